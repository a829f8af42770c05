// Single-threaded loops over gapless CPU memory.
#pragma once

#include <c10/core/ScalarType.h>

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

enum class Method {
  kInCache,
  // These two are for a source that is not in cache. A fresh target has just been zeroed.
  kIntoFresh,
  kIntoMapped,
};

// Converts, where the types differ, exactly as Tensor.to does.
void copy_span(const Span& span, Method method);

// to = (1 - weight) * to + weight * from, where `to` holds common floats.
void average_span(const Span& span, double weight, Method method);

}  // namespace fastclone
