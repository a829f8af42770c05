// The weighted mean of several lists of tensors: each source is read once, and the result written
// once.
#pragma once

#include <vector>

#include "../device/tables.h"
#include "../memory/ties.h"
#include "transfers.h"

namespace fastclone {

class Mean {
 public:
  // The sources are the recipe's, then any that have no weight and are only checked. A single
  // integer comes from the source with the index `leader`. A target may be one of its sources.
  // If the targets `are_new`, none is looked for among the sources. Nothing is written yet.
  Mean(size_t count, TensorAt targets, const std::vector<TensorAt>& sources, MeanSteps recipe,
       size_t leader, bool are_new = false, bool has_kernel = false);

  // With `has_kernel`, the means that run() leaves to the Triton kernel.
  const Tables& tables() const { return tables_; }

  // The targets that hold several integers. They get the leader's, if the caller finds all equal.
  const std::vector<size_t>& unaveraged() const { return unaveraged_; }

  // False if anything needs a closer look. It must not be run then.
  bool is_simple() const { return is_simple_; }
  bool is_slow() const { return nbytes_ >= kSlow || !on_devices_.empty() || integers_.is_slow(); }

  void bump_versions() const;
  void run() const;

 private:
  struct Item {
    char* to;
    size_t count;
    at::ScalarType to_type, from_type;
    // Where the target starts if all targets are laid end to end. Tasks divide that range.
    size_t position;
  };
  // A target, then its sources.
  using Row = std::vector<at::Tensor>;
  // Rows with one device and one type for their sums, and their scratch buffers.
  struct Group {
    std::vector<const Row*> rows;
    std::vector<int64_t> sizes;
    // Fused arithmetic takes one type, so narrower sources arrive in `widened` first.
    at::Tensor sums, widened;
  };

  void add(const at::Tensor& target, c10::ArrayRef<const at::Tensor*> sources);
  void run_piece(size_t from, size_t to, Target target) const;
  std::vector<Group> groups_with_scratch() const;
  void run_on_device(const Group& group) const;

  MeanSteps recipe_;
  std::vector<size_t> unaveraged_;
  std::vector<Item> items_;
  // For each item, one for each step.
  std::vector<const char*> addresses_;
  std::vector<c10::Storage> held_;
  std::vector<Row> on_devices_;
  Tables tables_;
  Transfers integers_;
  std::vector<c10::TensorImpl*> written_;
  size_t nbytes_ = 0, most_elements_ = 0;
  bool is_simple_ = false;
};

}  // namespace fastclone
