// The writes that are left to the Triton kernel, as tables of addresses. Python launches it.
#pragma once

#include <string_view>
#include <tuple>
#include <vector>

#include "fused.h"

namespace fastclone {

class Tables {
 public:
  // What one launch does: its job, its GPU, and the types of its targets and its sources.
  using Kind = std::tuple<std::string_view, int, at::ScalarType, at::ScalarType>;

  // Whether `add` takes this change of two plain tensors of one shape.
  static bool can_take(const at::Tensor& to, const at::Tensor& from, Change change);

  void add(const at::Tensor& to, const at::Tensor& from, Change change);
  void add_mean(const at::Tensor& to, c10::ArrayRef<const at::Tensor*> sources);

  std::vector<Kind> kinds() const;

  // For each kind, a row for each target: its number of elements, its counter for stochastic
  // rounding, its address, and its sources'. The addresses are read now, as a storage can move.
  std::vector<std::vector<int64_t>> rows() const;

 private:
  struct Place {
    c10::Storage storage;
    size_t begin, end;
  };
  struct Table {
    Kind kind;
    // Each row's number of elements and counter.
    std::vector<std::pair<int64_t, uint32_t>> heads;
    // Each row's target, then its sources.
    std::vector<Place> places;
  };

  void add_row(std::string_view job, const at::Tensor& to, c10::ArrayRef<const at::Tensor*> sources,
               uint32_t counter);

  std::vector<Table> tables_;
};

}  // namespace fastclone
