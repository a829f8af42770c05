// Single-threaded work on gapless CPU memory.
#pragma once

#include <c10/core/ScalarType.h>

#include <span>
#include <string>
#include <vector>

namespace fastclone {

struct Span {
  char* to;
  const char* from;
  size_t count;
  c10::ScalarType to_type;
  c10::ScalarType from_type;
  // The first element's counter, from which stochastic rounding takes its noise.
  uint32_t counter = 0;

  size_t nbytes() const { return count * c10::elementSize(to_type); }
  Span slice(size_t first, size_t length) const;
};

// The state of the target's memory. Except for kInCache, the source is not in cache either.
enum class Target {
  kInCache,
  // The kernel has just zeroed the target's pages.
  kFresh,
  kUsed,
};

// Converts, where the types differ, exactly as Tensor.to does.
void copy_span(const Span& span, Target target);

// to = (1 - weight) * to + weight * from, where `to` holds common floats. A 16-bit result is
// rounded stochastically.
void blend_span(const Span& span, double weight, Target target);

// Exchanges the two sides, which must have one type.
void swap_span(const Span& span, Target target);

// A weighted mean as a series of lerps, so that sources which arrive one by one give the same bits.
// Sources with a negative weight come last and have a running mean of their own, since a single
// total could pass through zero.
struct MeanSteps {
  // For each source, how far it moves its running mean: 1 for the first source of each mean.
  std::vector<double> steps;
  size_t positives;
  // The weights of the two means, if there are two.
  double positive_total, negative_total;
};

// The sources have one type, and all hold common floats. `to` may be one of them.
struct MeanSpan {
  char* to;
  std::span<const char* const> from;
  const MeanSteps& recipe;
  size_t count;
  c10::ScalarType to_type;
  c10::ScalarType from_type;
};
void mean_span(const MeanSpan& span, Target target);

// For each job that has been timed, the loop that won: "copy into used pages: avx2, streaming".
std::vector<std::string> chosen_loops();

// For tests: makes every job use its candidate loop of this number, modulo its count of loops. -1
// ends that.
void force_loop(int number);

}  // namespace fastclone
