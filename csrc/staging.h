// Transfers between a device and the host, with as few waits as can be.
#pragma once

#include "fused.h"

namespace fastclone {

// Each is a copy, or an average into the host, of two tensors that are gapless and laid out alike.
// All are complete on return. Pinned memory takes one wait for each device. Pageable memory would
// take one for each tensor, so it goes through a pinned buffer, and takes one each time that fills.
void run_with_host(const std::vector<Transfer>& transfers);

}  // namespace fastclone
