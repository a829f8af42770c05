// Compares every candidate loop with plain scalar code, at odd sizes and alignments.
#include <ATen/OpMathType.h>

#include <cmath>
#include <cstring>
#include <random>
#include <thread>

#include "cpu/fastest_loop.h"
#include "cpu/instructions.h"
#include "cpu/rounding.h"
#include "expect.h"

namespace every_loop {

using fastclone::Target;

template <typename T>
constexpr c10::ScalarType kType = c10::CppTypeToScalarType<T>::value;

// Elements that start `shift` of them after a cache line, with others on both sides.
template <typename T>
struct Run {
  static constexpr size_t kMargin = 64;

  Run(size_t count, size_t shift, std::mt19937& random) : all(count + 4 * kMargin) {
    const size_t past_line = reinterpret_cast<uintptr_t>(all.data()) % fastclone::kCacheLine;
    first = 2 * kMargin - past_line / sizeof(T) + shift;
    for (T& value : all) value = any_value(random());
  }

  // Ordinary numbers, ties between two bfloat16s, denormals and infinities.
  static T any_value(uint32_t bits) {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(bits);
    } else {
      const double sign = bits & 1 ? -1 : 1, fraction = bits / 0x1p32;
      const double choices[] = {INFINITY, fraction * std::numeric_limits<T>::min(),
                                1 + (bits >> 24) / 256.0, fraction * 100};
      return static_cast<T>(
          static_cast<at::opmath_type<T>>(sign * choices[std::min(bits / 2 % 8, 3u)]));
    }
  }

  T& operator[](size_t i) { return all[first + i]; }
  char* start() { return reinterpret_cast<char*>(all.data() + first); }

  bool equals(const Run& other) const {
    return std::equal(all.begin(), all.end(), other.all.begin(), [](const T& a, const T& b) {
      return std::memcmp(&a, &b, sizeof(T)) == 0 || (a != a && b != b);
    });
  }

  std::vector<T> all;
  size_t first;
};

// `scalar` does to one pair of elements what `loop` should do to all.
template <typename To, typename From, typename Loop, typename Scalar>
void compare(Loop loop, Scalar scalar) {
  std::mt19937 random;
  for (const size_t count : {0, 1, 63, 65, 257, 1025, 1601, 16500}) {
    for (const auto& [to_shift, from_shift] : {std::pair{0, 1}, {1, 0}, {31, 2}}) {
      Run<To> to(count, to_shift, random), expected_to = to;
      Run<From> from(count, from_shift, random), expected_from = from;
      for (size_t i = 0; i < count; ++i) scalar(expected_to[i], expected_from[i]);
      loop(fastclone::Span{to.start(), from.start(), count, kType<To>, kType<From>});
      EXPECT(to.equals(expected_to) && from.equals(expected_from));
    }
  }
}

template <typename Math>
Math multiply_add(Math a, Math b, Math c) {
  bool fuses = false;
  fastclone::for_each_instruction_set([&]<typename Set>(Set) { fuses = Set::kFuses; });
  return fuses ? std::fma(a, b, c) : a * b + c;
}

template <typename Math>
Math lerp(Math a, Math b, double weight) {
  const Math w = static_cast<Math>(weight);
  if (!std::isfinite(a + b)) return a + b;
  return weight < 0.5 ? multiply_add(w, b - a, a) : multiply_add(w - 1, b - a, b);
}

template <typename To, typename From = To>
void compare_blend(double weight) {
  using Math = at::opmath_type<To>;
  uint32_t counter = 0;
  const auto loop = [&](auto span) {
    fastclone::blend_span(span, weight, Target::kUsed);
    counter = 0;
  };
  compare<To, From>(loop, [&](To& to, From from) {
    const Math value = lerp<Math>(to, from, weight);
    if constexpr (sizeof(To) == 2) {
      fastclone::round_into(to, value, fastclone::noise_of(counter++));
    } else {
      to = value;
    }
  });
}

// Of the source and of ones.
template <typename To, typename From>
void compare_mean() {
  const fastclone::MeanSteps recipe{{1, 0.75}, 2, 1, 0};
  const auto loop = [&](fastclone::Span span) {
    std::vector<From> ones(span.count, From(1));
    const char* sources[] = {span.from, reinterpret_cast<const char*>(ones.data())};
    fastclone::mean_span({span.to, sources, recipe, span.count, kType<To>, kType<From>},
                         Target::kUsed);
  };
  compare<To, From>(loop, [](To& to, From from) {
    to = static_cast<at::opmath_type<To>>(lerp<at::opmath_type<From>>(from, 1, 0.75));
  });
}

void check_candidates() {
  const auto copy = [](auto span) { fastclone::copy_span(span, Target::kUsed); };
  const auto assign = [](auto& to, auto from) { to = from; };
  for (size_t number = 0; number < fastclone::FastestLoop::kMostLoops; ++number) {
    fastclone::force_loop(static_cast<int>(number));
    compare<uint8_t, uint8_t>(copy, assign);
    compare<at::BFloat16, float>(copy, assign);
    compare<uint8_t, uint8_t>([](auto span) { fastclone::swap_span(span, Target::kUsed); },
                              [](uint8_t& a, uint8_t& b) { std::swap(a, b); });
    // These have at most four candidates, so each meets both weights.
    const double weight = number < 4 ? 0.001 : 0.7;
    compare_blend<float>(weight), compare_blend<double>(weight);
    compare_blend<at::Half>(weight), compare_blend<at::BFloat16>(weight);
    compare_blend<float, at::BFloat16>(weight);
    compare_blend<at::Half, float>(weight), compare_blend<at::BFloat16, float>(weight);
  }
  fastclone::force_loop(-1);
  compare_mean<float, float>(), compare_mean<double, double>();
  compare_mean<at::Half, at::Half>(), compare_mean<at::BFloat16, at::BFloat16>();
  compare_mean<float, at::BFloat16>();
}

// Several threads time the loops of one job.
void check_timing_on_threads() {
  const auto take_part = [] {
    std::vector<char> a(size_t{128} << 10, 1), b(a.size(), 2);
    for (int turn = 0; turn < 199; ++turn) {
      fastclone::swap_span({a.data(), b.data(), a.size(), at::kByte, at::kByte}, Target::kUsed);
    }
    EXPECT(a.back() == 2 && b.front() == 1);
  };
  std::thread other(take_part);
  take_part();
  other.join();
  const std::vector<std::string> lines = fastclone::chosen_loops();
  EXPECT(std::any_of(lines.begin(), lines.end(), [](auto& s) { return s.starts_with("swap: "); }));
}

}  // namespace every_loop
