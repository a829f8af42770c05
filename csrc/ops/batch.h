// Copies many tensors at once, each into a storage of its own.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <functional>
#include <optional>
#include <vector>

#include "../memory/plan.h"
#include "transfers.h"

namespace fastclone {

// Detached copies of any tensors, on their own devices. Ordinary tensors that view one storage
// come back as views of one new storage; a storage's only view copies just its own elements.
std::vector<at::Tensor> clone_tensors(at::TensorList sources);

// Supplies CPU storages of a special kind, such as pinned or shared.
using CpuAllocator = std::function<c10::Storage(size_t nbytes)>;

// Hands out each copy as its source is added, so that a caller can build around it at once. A
// large copy has no elements until allocate(), and no copy is sure to have its values until fill().
// Large copies within a device are launched as they are added, so that it works while the host
// does.
class Batch {
 public:
  explicit Batch(CpuAllocator allocator = nullptr);

  // For a caller that wants the tensors alone, and will not call fill().
  void leave_unfilled() { launches_early_ = false; }

  // A gapless copy of the elements of `source`, which must be readable or a plain meta tensor.
  at::Tensor add(const at::Tensor& source, std::optional<at::ScalarType> dtype = std::nullopt,
                 std::optional<at::Device> device = std::nullopt);

  // A view, laid out as `source` is, of the batch's one copy of its whole storage.
  at::Tensor add_with_storage(const at::Tensor& source);

  // Two steps, so that a caller can drop its lock for the second. Each is called once.
  void allocate();
  bool is_slow() const { return transfers_.is_slow(); }
  void fill() const { transfers_.run(); }

 private:
  // A copy that waits for its memory.
  struct Deferred {
    at::Tensor to;
    Layout layout;
    // Undefined for a further view of an earlier copy's storage.
    at::Tensor from;
  };
  struct StorageCopy {
    c10::Storage source, copy;
  };

  void add_within_device(const at::Tensor& copy, const at::Tensor& source);
  at::Tensor defer(Layout layout, c10::Storage storage, at::Tensor from);
  c10::Storage allocate_alone(size_t nbytes, at::Device device) const;
  std::vector<c10::DataPtr> allocate_deferred();

  CpuAllocator allocator_;
  std::vector<Deferred> deferred_;
  ska::flat_hash_map<const c10::StorageImpl*, StorageCopy> storages_;
  Transfers transfers_;
  // The copies within a device that are too small for a launch of their own, and their bytes.
  std::vector<Transfer> unlaunched_;
  size_t unlaunched_bytes_ = 0;
  bool launches_early_ = true;
};

}  // namespace fastclone
