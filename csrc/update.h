// Overwrites or averages existing tensors.
#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "transfers.h"

namespace fastclone {

class Update {
 public:
  // The tensor at an index. Borrowed, because with thousands of small tensors the time goes in
  // waiting for memory, and a reference count is one more place to touch.
  using Tensors = c10::function_ref<const at::Tensor&(size_t)>;

  // The first `averaged` pairs move `weight` of the way to their sources, if they hold floating
  // values; all others are copied. Nothing is written yet.
  Update(size_t count, Tensors targets, Tensors sources, size_t averaged, double weight);

  // False if some pair is not plain, does not match, cannot be written, or overlaps another in
  // any way but as its exact double. It is for the caller to find out whether that is an error.
  bool is_simple() const { return simple_; }
  bool is_slow() const { return transfers_.is_slow(); }

  // The pairs that run() leaves to the caller: those that are not simple, and averages that the
  // CPU kernels cannot do.
  const std::vector<size_t>& leftovers() const { return leftovers_; }

  // Tells autograd of the writes. The targets must still be alive.
  void bump_versions() const;
  void run() const { transfers_.run(Method::kIntoMapped); }

  enum class Verdict : char { kWrite, kSkip, kRepeat, kDoubtful };

 private:
  void add(size_t index, const at::Tensor& target, const at::Tensor& source, Verdict verdict);

  size_t averaged_;
  double weight_;
  Transfers transfers_;
  std::vector<c10::TensorImpl*> written_;
  std::vector<size_t> leftovers_;
  bool simple_ = true;
};

}  // namespace fastclone
