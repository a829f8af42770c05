// The loops themselves, written once for every instruction set. The compiler vectorises them.
#pragma once

#include <ATen/OpMathType.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "instructions.h"
#include "kernels.h"
#include "rounding.h"

namespace fastclone::loops {

// A step does the work on a run of elements. It returns false to leave the span to torch.

struct Copy {
  using To = char;
  using From = char;
  static constexpr bool kReadsTarget = false;

  template <typename>
  C10_ALWAYS_INLINE static bool step(char* to, const char* from, size_t count, double, uint32_t) {
    return std::memcpy(to, from, count), true;
  }
};

struct Swap {
  using To = char;
  using From = char;
  static constexpr bool kReadsTarget = true;

  template <typename>
  C10_ALWAYS_INLINE static bool step(char* __restrict to, const char* from, size_t count, double,
                                     uint32_t) {
    char* __restrict other = const_cast<char*>(from);
    for (size_t i = 0; i < count; ++i) std::swap(to[i], other[i]);
    return true;
  }
};

struct NarrowToBFloat16 {
  using To = at::BFloat16;
  using From = float;
  static constexpr bool kReadsTarget = false;

  // Returns false on meeting a NaN, so that torch chooses that NaN's bits.
  template <typename>
  C10_ALWAYS_INLINE static bool step(To* __restrict to, const float* __restrict from, size_t count,
                                     double, uint32_t) {
    int met_nan = 0;
    for (size_t i = 0; i < count; ++i) {
      uint32_t bits;
      std::memcpy(&bits, from + i, sizeof bits);
      met_nan |= from[i] != from[i];
      to[i].x = static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    }
    return !met_nan;
  }
};

// torch's own lerp, so that results agree with it, except that infinities do not become NaN.
template <typename Set, typename Math>
struct Lerp {
  explicit Lerp(double exact_weight)
      : weight(nonzero(exact_weight)),
        decay(nonzero(1 - exact_weight)),
        near_target(weight < Math(0.5)),
        stride(near_target ? weight : weight - 1) {}

  // A factor of 0 would turn an infinity into NaN too.
  static Math nonzero(double factor) {
    return std::max(static_cast<Math>(factor), std::numeric_limits<Math>::min());
  }

  C10_ALWAYS_INLINE Math operator()(Math old, Math fresh) const {
    const Math gap = fresh - old, base = near_target ? old : fresh;
    const Math lerp = Set::kFuses ? std::fma(stride, gap, base) : stride * gap + base;
    const Math blend = decay * old + weight * fresh;
    return std::abs(gap) <= std::numeric_limits<Math>::max() ? lerp : blend;
  }

  const Math weight, decay;
  const bool near_target;
  const Math stride;
};

template <typename Target, typename Source = Target>
struct Blend {
  using To = Target;
  using From = Source;
  static constexpr bool kReadsTarget = true;

  template <typename Set>
  C10_ALWAYS_INLINE static bool step(To* __restrict to, const From* __restrict from, size_t count,
                                     double weight, uint32_t counter) {
    const Lerp<Set, at::opmath_type<To>> lerp(weight);
    for (size_t i = 0; i < count; ++i, ++counter) {
      if constexpr (sizeof(To) == 2) {
        round_into(to[i], lerp(to[i], from[i]), noise_of(counter));
      } else {
        to[i] = lerp(to[i], from[i]);
      }
    }
    return true;
  }
};

// How many runs of `run_bytes` a lane has. Lanes that lie a multiple of 4 KiB apart share their
// cache sets, and streaming is then up to nine times as slow on Zen 3 if the target lies at the
// source's place in its page, as malloc's large blocks all do.
constexpr size_t runs_in_lane(size_t runs, size_t lanes, size_t run_bytes) {
  const size_t even = runs / lanes, period = 4096 / run_bytes, stagger = 5;
  return lanes > 1 && even >= period ? even - (even + stagger) % period : even;
}

// Runs a step over a whole span. Several lanes read several places at once, so that memory stays
// busy while the CPU's prefetcher restarts at a new page in one lane.
template <typename Set, typename Work, size_t kLanes, bool kStreams>
C10_ALWAYS_INLINE bool sweep(const Span& span, double weight) {
  using To = typename Work::To;
  using From = typename Work::From;
  constexpr bool kIsCopy = std::is_same_v<Work, Copy>;
  constexpr size_t kRunBytes = kIsCopy ? kCacheLine : 4 * kCacheLine, kRun = kRunBytes / sizeof(To);
  auto* to = reinterpret_cast<To*>(span.to);
  const auto* from = reinterpret_cast<const From*>(span.from);
  const size_t count = span.nbytes() / sizeof(To);
  const size_t to_next_line = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
  const size_t head =
      to_next_line % sizeof(To) ? count : std::min(count, to_next_line / sizeof(To));
  const size_t lane = runs_in_lane((count - head) / kRun, kLanes, kRunBytes) * kRun;
  const size_t tail = head + kLanes * lane;
  bool is_done = Work::template step<Set>(to, from, head, weight, span.counter);
  for (size_t first = head; first < head + lane; first += kRun) {
    for (size_t i = 0; i < kLanes; ++i) {
      const size_t at = first + i * lane;
      const uint32_t counter = span.counter + static_cast<uint32_t>(at);
      if constexpr (kLanes > 1) {
        fetch_ahead(from + at, kRun * sizeof(From), kIsCopy ? 512 : 1024);
        if (!kIsCopy && !kStreams) fetch_ahead(to + at, kRunBytes, 1024);
      }
      if constexpr (kIsCopy) {
        Set::template move_line<kStreams>(to + at, from + at);
      } else if constexpr (kStreams) {
        alignas(kCacheLine) To run[kRun];
        is_done &= Work::template step<Set>(run, from + at, kRun, weight, counter);
        for (size_t line = 0; line < kRunBytes; line += kCacheLine) {
          Set::template move_line<true>(reinterpret_cast<char*>(to + at) + line,
                                        reinterpret_cast<const char*>(run) + line);
        }
      } else {
        is_done &= Work::template step<Set>(to + at, from + at, kRun, weight, counter);
      }
    }
  }
  if constexpr (kStreams) Set::finish_streaming();
  return Work::template step<Set>(to + tail, from + tail, count - tail, weight,
                                  span.counter + static_cast<uint32_t>(tail)) &&
         is_done;
}

// How many elements of a mean are worked out at a time, from each source in turn.
constexpr size_t kMeanRun = 64;

// The running mean of `count` elements, over the sources from `begin` up to `end`.
template <typename Set, typename From, typename Math>
C10_ALWAYS_INLINE void running_mean(Math* __restrict means, const MeanSpan& span, size_t begin,
                                    size_t end, size_t first, size_t count) {
  const auto source = [&](size_t n) { return reinterpret_cast<const From*>(span.from[n]) + first; };
  for (size_t i = 0; i < count; ++i) means[i] = source(begin)[i];
  fetch_ahead(source(begin), kMeanRun * sizeof(From), 1024);
  for (size_t n = begin + 1; n < end; ++n) {
    const From* __restrict from = source(n);
    const Lerp<Set, Math> lerp(span.recipe.steps[n]);
    fetch_ahead(from, kMeanRun * sizeof(From), 1024);
    for (size_t i = 0; i < count; ++i) means[i] = lerp(means[i], from[i]);
  }
}

template <typename Set, typename From, typename Math>
C10_ALWAYS_INLINE void mean_of_run(Math* __restrict means, const MeanSpan& span, size_t first,
                                   size_t count) {
  const MeanSteps& recipe = span.recipe;
  running_mean<Set, From>(means, span, 0, recipe.positives, first, count);
  if (recipe.positives == span.from.size()) return;
  Math others[kMeanRun];
  running_mean<Set, From>(others, span, recipe.positives, span.from.size(), first, count);
  const Math positive = recipe.positive_total, negative = recipe.negative_total;
  for (size_t i = 0; i < count; ++i) {
    means[i] = means[i] == others[i] ? means[i] : means[i] * positive + others[i] * negative;
  }
}

template <typename To, typename Math>
C10_ALWAYS_INLINE void round_run(char* __restrict to, const Math* __restrict means, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    reinterpret_cast<To*>(to)[i] = static_cast<To>(static_cast<at::opmath_type<To>>(means[i]));
  }
}

template <typename Set, typename From>
C10_ALWAYS_INLINE void mean(const MeanSpan& span, bool streams) {
  const size_t itemsize = c10::elementSize(span.to_type);
  streams &= Set::kCanStream && reinterpret_cast<uintptr_t>(span.to) % kCacheLine == 0;
  const auto run = [&](size_t first, size_t count,
                       bool is_streamed) __attribute__((always_inline)) {
    alignas(kCacheLine) at::opmath_type<From> means[kMeanRun];
    alignas(kCacheLine) char rounded[kMeanRun * sizeof(double)];
    mean_of_run<Set, From>(means, span, first, count);
    char *place = span.to + first * itemsize, *to = is_streamed ? rounded : place;
    switch (span.to_type) {
      case at::kFloat:
        round_run<float>(to, means, count);
        break;
      case at::kDouble:
        round_run<double>(to, means, count);
        break;
      case at::kHalf:
        round_run<at::Half>(to, means, count);
        break;
      default:
        round_run<at::BFloat16>(to, means, count);
    }
    for (size_t at = 0; is_streamed && at < count * itemsize; at += kCacheLine) {
      Set::template move_line<true>(place + at, rounded + at);
    }
  };
  const size_t whole = span.count / kMeanRun * kMeanRun;
  for (size_t first = 0; first < whole; first += kMeanRun) run(first, kMeanRun, streams);
  run(whole, span.count - whole, false);
  if (streams) Set::finish_streaming();
}

}  // namespace fastclone::loops
