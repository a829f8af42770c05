// Copies through torch's operators, on any device: few launches, on the current stream.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace fastclone {

struct TensorPair {
  at::Tensor to;
  at::Tensor from;
};

// Waits for a device only where the host takes part in a transfer, and then once.
void copy_fused(const std::vector<TensorPair>& pairs);

// Sends CPU tensors down this path too, so that it can be tested without an accelerator.
void force_fused(bool forced);
bool is_fused_forced();

}  // namespace fastclone
