// Overwrites or averages existing tensors.
#pragma once

#include <vector>

#include "transfers.h"

namespace fastclone {

class Update {
 public:
  // The first `averaged` pairs move `weight` of the way to their sources, if they hold floating
  // values; all others are copied. Nothing is written yet.
  Update(at::TensorList targets, at::TensorList sources, size_t averaged, double weight);

  // False if some pair is not plain, does not match, cannot be written, or overlaps another in
  // any way but as its exact double. It is for the caller to find out whether that is an error.
  bool is_simple() const { return simple_; }
  bool is_slow() const { return transfers_.is_slow(); }

  // The pairs that run() leaves to the caller: those that are not simple, and averages that the
  // CPU kernels cannot do.
  const std::vector<size_t>& leftovers() const { return leftovers_; }

  void run() const;

 private:
  Transfers transfers_;
  std::vector<at::Tensor> written_;
  std::vector<size_t> leftovers_;
  bool simple_ = true;
};

}  // namespace fastclone
