// Which pieces of memory overlap.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace fastclone {

struct Range {
  const char* begin;
  const char* end;
};

// The address range of the tensor's whole storage. Nothing if it has no storage, or if its device's
// addresses mean nothing.
std::optional<Range> storage_range(const at::Tensor& tensor);

// In order, the indices of the ranges that overlap another, and of those that are not known.
std::vector<size_t> may_overlap(const std::vector<std::optional<Range>>& ranges);

}  // namespace fastclone
