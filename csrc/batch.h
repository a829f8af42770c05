// Copies many tensors at once, each into a storage of its own.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <vector>

#include "plan.h"
#include "transfers.h"

namespace fastclone {

// Detached copies of any tensors, on their own devices. Ordinary tensors that view one storage
// come back as views of one new storage; a storage's only view copies just its own elements.
std::vector<at::Tensor> clone_tensors(at::TensorList sources);

struct Request {
  // Must be readable.
  at::Tensor source;
  // Copies the source's storage and views it alike, in place of compacting the elements. Requests
  // for one storage share one copy of it. Neither type nor device can change.
  bool whole_storage = false;
  std::optional<at::ScalarType> dtype = std::nullopt;
  std::optional<at::Device> device = std::nullopt;
};

// Supplies CPU storages of a special kind, such as pinned or shared.
using CpuAllocator = std::function<c10::Storage(size_t nbytes)>;

// Two steps, so that a caller can drop its lock for the second.
class Batch {
 public:
  // Plans and allocates.
  explicit Batch(const std::vector<Request>& requests, const CpuAllocator& allocator = nullptr);

  bool is_slow() const { return transfers_.is_slow(); }

  // Copies the bytes and returns a tensor per request. Call it once.
  std::vector<at::Tensor> fill();

 private:
  std::vector<at::Tensor> copies_;
  Transfers transfers_;
};

}  // namespace fastclone
