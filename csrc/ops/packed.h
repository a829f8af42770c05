// Copies of quantized layers' packed weights, which can only be unpacked and packed again.
#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

namespace fastclone {

// Whether it is the packed weights of a linear layer or a convolution.
bool is_packed_weights(const c10::ivalue::Object& object);

// On all threads. torch's own copy shares its bias with the source, unless `with_own_tensors`.
std::vector<c10::IValue> copy_packed(const std::vector<c10::IValue>& sources,
                                     bool with_own_tensors);

}  // namespace fastclone
