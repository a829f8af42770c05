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

// Where the target is. For all but the first, the source is not in cache.
enum class Target {
  kInCache,
  // The kernel has just zeroed it.
  kFresh,
  kUsed,
};

// Converts, where the types differ, exactly as Tensor.to does.
void copy_span(const Span& span, Target target);

// to = (1 - weight) * to + weight * from, where `to` holds common floats. If those have 16 bits,
// they are rounded stochastically.
void blend_span(const Span& span, double weight, Target target);

// Both sides have one type, and both are written.
void swap_span(const Span& span, Target target);

// A weighted mean as running means, which sources that arrive one by one can follow to the bit.
// Those with a negative weight come last and have a mean of their own, since a single total could
// pass through zero.
struct MeanSteps {
  // For each source, how far it moves its running mean. That is 1 for the first of each.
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

// For each job that has been timed, the loop that won: "copy into used pages: avx2 streaming".
std::vector<std::string> chosen_loops();

// For tests: every job takes its candidate of this number, modulo theirs. -1 ends that.
void force_loop(int number);

}  // namespace fastclone
