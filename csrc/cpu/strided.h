// Averages CPU tensors that have gaps, or that are laid out differently.
#pragma once

#include "../device/fused.h"

namespace fastclone {

void blend_strided(const at::Tensor& to, const at::Tensor& from, Change change);

}  // namespace fastclone
