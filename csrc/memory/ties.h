// Judges pairs of tensors that are to be written, one by one and then by how they overlap.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <map>
#include <vector>

#include "overlap.h"

namespace fastclone {

// Gives the tensor at an index. The tensor is borrowed: with thousands of small tensors the time
// goes in waiting for memory, and a reference count is one more place to touch.
using TensorAt = c10::function_ref<const at::Tensor&(size_t)>;

// Prefetches the tensors that a loop over `count` of them will reach after `index`.
void prefetch_after(size_t index, size_t count, TensorAt tensors);

enum class Verdict : char {
  kWrite,
  kSkip,
  // Another pair's write already covers this pair.
  kRepeat,
  kDoubtful,
};

bool is_same_view(const at::Tensor& a, const at::Tensor& b);

// Whether a readable tensor can be written, with each element once.
bool is_writable(const at::Tensor& target);

// Gives a lazy clone memory of its own now, as a write would. Returns whether it has moved.
bool materialise(const at::Tensor& tensor);

class Ties {
 public:
  Ties(size_t count, TensorAt targets, TensorAt sources) : targets_(targets), sources_(sources) {
    extents_.reserve(2 * count);
  }

  void add_source(size_t pair, bool is_written);
  void add_target(size_t pair);

  // Changes the verdicts of the pairs that overlap, and returns whether any do. It recognises exact
  // repeats, the slices of a flat buffer and the columns of a matrix. `is_copied` tells a copy from
  // an average, which wins where both write the same memory.
  bool resolve(std::vector<Verdict>& verdicts, c10::function_ref<bool(size_t)> is_copied);

  // For a copied flat buffer, the parts of it that are averaged under other names, in order.
  const std::map<size_t, std::vector<Range>>& averaged_parts() const { return averaged_parts_; }

 private:
  struct Extent {
    Range range;
    uint32_t pair;
    bool is_source, is_written;
  };

  const at::Tensor& tensor_of(const Extent& extent) const;
  bool is_part_of(size_t inner, size_t outer) const;
  bool is_next_column(const Extent& extent, const Extent& previous, const char* row) const;

  TensorAt targets_, sources_;
  std::vector<Extent> extents_;
  std::map<size_t, std::vector<Range>> averaged_parts_;
};

}  // namespace fastclone
