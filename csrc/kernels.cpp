#include "kernels.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "plan.h"
#include "prefetch.h"
#include "threads.h"

#if defined(__x86_64__) && defined(__GNUC__) && !defined(FASTCLONE_PORTABLE)
#include <immintrin.h>
#define FASTCLONE_X86
#endif

namespace fastclone {
namespace {

// Given much more than this at once, memcpy changes to a method that is slower into fresh pages.
constexpr size_t kMemcpyPiece = size_t{128} << 10;

void copy_cached(char* to, const char* from, size_t nbytes) {
  for (size_t done = 0; done < nbytes; done += kMemcpyPiece) {
    std::memcpy(to + done, from + done, std::min(kMemcpyPiece, nbytes - done));
  }
}

// torch's own lerp, so that results agree with it, except that infinities do not become NaN.
template <typename T, bool kFusedMultiplyAdd>
C10_ALWAYS_INLINE void average_loop(const Span& span, double exact_weight) {
  using Math = at::opmath_type<T>;
  T* __restrict to = reinterpret_cast<T*>(span.to);
  const T* __restrict from = reinterpret_cast<const T*>(span.from);
  const Math weight = static_cast<Math>(exact_weight), decay = static_cast<Math>(1 - exact_weight);
  const bool near_target = weight < Math(0.5);
  const Math step = near_target ? weight : weight - 1;
  for (size_t i = 0, count = span.count; i < count; ++i) {
    const Math old = to[i], fresh = from[i], gap = fresh - old, base = near_target ? old : fresh;
    const Math lerp = kFusedMultiplyAdd ? std::fma(step, gap, base) : step * gap + base;
    const Math blend = decay * old + weight * fresh;
    to[i] = static_cast<T>(std::abs(gap) <= std::numeric_limits<Math>::max() ? lerp : blend);
  }
}

#ifdef FASTCLONE_X86
const bool kHasAvx2 =
    (__builtin_cpu_init(), __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));

// Streaming stores skip the read of the target that a cached store begins with. AMD's are only fast
// in a single sequence, and only pay if the kernel has not just zeroed the target. Intel's pay in
// lanes and anywhere, from Ice Lake on, which is the first with GFNI.
const bool kStreamsFreely = __builtin_cpu_is("intel") && __builtin_cpu_supports("gfni");

// A loop over memory that is not in cache reads this many places at once, so that memory stays busy
// while the CPU's prefetcher restarts at a new page in one.
constexpr size_t kLanes = 4;
constexpr size_t kShortestInLanes = 4096;

bool suits_lanes(const Span& span, Method method) {
  return kHasAvx2 && method != Method::kInCache && span.nbytes() >= kShortestInLanes;
}

// It may point past the memory, which a prefetch is free to do.
C10_ALWAYS_INLINE void fetch_ahead(const void* start, size_t nbytes, size_t distance) {
  for (size_t done = 0; done < nbytes; done += kCacheLine) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(start) + done + distance;
    _mm_prefetch(reinterpret_cast<const char*>(ahead), _MM_HINT_T1);
  }
}

template <bool kStreams>
__attribute__((target("avx2"), always_inline)) inline void copy_line(char* to, const char* from) {
  const auto* source = reinterpret_cast<const __m256i*>(from);
  auto* line = reinterpret_cast<__m256i*>(to);
  const __m256i low = _mm256_loadu_si256(source), high = _mm256_loadu_si256(source + 1);
  if constexpr (kStreams) {
    _mm256_stream_si256(line, low);
    _mm256_stream_si256(line + 1, high);
  } else {
    _mm256_store_si256(line, low);
    _mm256_store_si256(line + 1, high);
  }
}

template <bool kStreams, size_t kWays>
__attribute__((target("avx2"))) void copy_lines(char* to, const char* from, size_t nbytes) {
  const size_t head = std::min(nbytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  const size_t lane = (nbytes - head) / (kWays * kCacheLine) * kCacheLine,
               tail = head + kWays * lane;
  std::memcpy(to, from, head);
  for (size_t first = head; first < head + lane; first += kCacheLine) {
    for (size_t i = 0; i < kWays; ++i) {
      const size_t line = first + i * lane;
      if constexpr (kWays > 1) fetch_ahead(from + line, kCacheLine, 512);
      copy_line<kStreams>(to + line, from + line);
    }
  }
  if constexpr (kStreams) _mm_sfence();
  std::memcpy(to + tail, from + tail, nbytes - tail);
}

// Calls `step` on short runs of the span, a lane after another. Returns the end that is left over.
template <typename To, typename From, typename Step>
C10_ALWAYS_INLINE Span in_lanes(const Span& span, Step step) {
  constexpr size_t kRun = 4 * kCacheLine / sizeof(From);
  const size_t lane = span.count / (kLanes * kRun) * kRun;
  for (size_t first = 0; first < lane; first += kRun) {
    for (size_t at = first; at < kLanes * lane; at += lane) {
      char* to = span.to + at * sizeof(To);
      const char* from = span.from + at * sizeof(From);
      fetch_ahead(to, kRun * sizeof(To), 1024);
      fetch_ahead(from, kRun * sizeof(From), 1024);
      step(Span{to, from, kRun, span.to_type, span.from_type});
    }
  }
  return span.slice(kLanes * lane, span.count - kLanes * lane);
}

// Returns what is left for torch: after a NaN, whose bits are torch's to choose, everything.
__attribute__((target("avx2"), flatten)) Span narrow_to_bfloat16(const Span& span) {
  int met_nan = 0;
  const Span rest = in_lanes<at::BFloat16, float>(span, [&](const Span& run) {
    auto* __restrict to = reinterpret_cast<at::BFloat16*>(run.to);
    const auto* __restrict from = reinterpret_cast<const float*>(run.from);
    for (size_t i = 0; i < run.count; ++i) {
      met_nan |= std::isnan(from[i]);
      to[i] = from[i];
    }
  });
  return met_nan ? span : rest;
}

template <typename T>
__attribute__((target("avx2,fma"), flatten)) void average_avx2(const Span& span, double weight,
                                                               Method method) {
  const auto step = [weight](const Span& run) { average_loop<T, true>(run, weight); };
  step(suits_lanes(span, method) ? in_lanes<T, T>(span, step) : span);
}
#endif

template <typename T>
void average_as(const Span& span, double weight, [[maybe_unused]] Method method) {
#ifdef FASTCLONE_X86
  if (kHasAvx2) return average_avx2<T>(span, weight, method);
#endif
#ifdef FP_FAST_FMAF
  average_loop<T, true>(span, weight);
#else
  average_loop<T, false>(span, weight);
#endif
}

at::Tensor borrow(const char* data, size_t count, c10::ScalarType type) {
  c10::DataPtr unowned(const_cast<char*>(data), c10::Device(c10::kCPU));
  return Layout::flat(count, type)
      .over({c10::Storage::use_byte_size_t(), count * c10::elementSize(type), std::move(unowned)});
}

// torch's vectorised kernel does the conversion, in pieces too small to wake its thread pool.
void convert(const Span& span) {
  const size_t most = at::in_parallel_region() ? span.count : kSerialElements;
  for (size_t done = 0; done < span.count; done += most) {
    const Span piece = span.slice(done, std::min(most, span.count - done));
    borrow(piece.to, piece.count, piece.to_type)
        .copy_(borrow(piece.from, piece.count, piece.from_type));
  }
}

void average_converted(const Span& span, double weight) {
  std::unique_ptr<char[]> scratch(new char[span.slice(0, kSerialElements).nbytes()]);
  for (size_t done = 0; done < span.count; done += kSerialElements) {
    const Span piece = span.slice(done, std::min(kSerialElements, span.count - done));
    convert({scratch.get(), piece.from, piece.count, piece.to_type, piece.from_type});
    average_span({piece.to, scratch.get(), piece.count, piece.to_type, piece.to_type}, weight,
                 Method::kInCache);
  }
}

}  // namespace

Span Span::slice(size_t first, size_t length) const {
  return {to + first * c10::elementSize(to_type), from + first * c10::elementSize(from_type),
          length, to_type, from_type};
}

void copy_span(const Span& span, [[maybe_unused]] Method method) {
#ifdef FASTCLONE_X86
  if (suits_lanes(span, method)) {
    if (span.to_type == span.from_type) {
      const auto copy = kStreamsFreely                 ? copy_lines<true, kLanes>
                        : method == Method::kIntoFresh ? copy_lines<false, kLanes>
                                                       : copy_lines<true, 1>;
      return copy(span.to, span.from, span.nbytes());
    }
    if (span.to_type == at::kBFloat16 && span.from_type == at::kFloat) {
      return convert(narrow_to_bfloat16(span));
    }
  }
#endif
  if (span.to_type != span.from_type) return convert(span);
  copy_cached(span.to, span.from, span.nbytes());
}

void average_span(const Span& span, double weight, Method method) {
  if (span.to_type != span.from_type) return average_converted(span, weight);
  switch (span.to_type) {
    case at::kFloat:
      return average_as<float>(span, weight, method);
    case at::kDouble:
      return average_as<double>(span, weight, method);
    case at::kBFloat16:
      return average_as<at::BFloat16>(span, weight, method);
    case at::kHalf:
      return average_as<at::Half>(span, weight, method);
    default:
      TORCH_CHECK(false, "cannot average ", span.to_type);
  }
}

}  // namespace fastclone
