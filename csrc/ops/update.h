// Overwrites, averages or exchanges existing tensors.
#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>
#include <vector>

#include "../cpu/rounding.h"
#include "../device/tables.h"
#include "../memory/ties.h"
#include "transfers.h"

namespace fastclone {

class Update {
 public:
  // The first `changed` pairs take `change`, and all others are copied, as are integers that were
  // to be averaged. Nothing is written yet.
  Update(size_t count, TensorAt targets, TensorAt sources, size_t changed, Change change,
         bool has_kernel = false);

  // With `has_kernel`, the writes that run() leaves to the Triton kernel. They are no leftovers.
  const Tables& tables() const { return tables_; }

  // The pairs that are not plain, do not match, cannot be written, or overlap others in any but the
  // usual ways. It is for the caller to find out whether that is an error.
  const std::vector<size_t>& doubtful() const { return doubtful_; }

  // The pairs that run() leaves to the caller: those, and changes that the core cannot make.
  const std::vector<size_t>& leftovers() const { return leftovers_; }

  // The pairs that were to be averaged, but hold no floats.
  const std::vector<size_t>& unaveraged() const { return unaveraged_; }

  // The first pair that is rounded stochastically, if any is.
  std::optional<size_t> first_rounded() const { return first_rounded_; }
  // Each number gives that rounding other noise.
  void set_step(uint64_t step) { transfers_.advance_counters(scramble(~step)); }

  bool is_slow() const { return transfers_.is_slow(); }

  // Tells autograd of the writes. The targets must still be alive.
  void bump_versions() const;
  void run(bool non_blocking = false) const { transfers_.run(non_blocking); }

 private:
  Change change_of(size_t index, const at::Tensor& target) const;
  void add(size_t index, const at::Tensor& target, const at::Tensor& source, Verdict verdict);

  size_t changed_;
  Change change_;
  bool has_kernel_;
  Transfers transfers_;
  Tables tables_;
  std::vector<c10::TensorImpl*> written_;
  std::vector<size_t> doubtful_, leftovers_, unaveraged_;
  std::optional<size_t> first_rounded_;
};

}  // namespace fastclone
