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

// to = (1 - weight) * to + weight * from, where `to` holds common floats.
void blend_span(const Span& span, double weight, Target target);

// Both sides have one type, and both are written.
void swap_span(const Span& span, Target target);

// The weighted mean of sources of one type, all common floats. `to` may be one of them.
struct MeanSpan {
  char* to;
  std::span<const char* const> from;
  std::span<const double> weights;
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
