// Transfers between a device and the host, with as few waits as can be.
#pragma once

#include "fused.h"

namespace fastclone {

// Each is a copy, or an average into the host, and all are complete on return. Pinned memory takes
// one wait for each device. Pageable memory would take one for each tensor, so it goes through a
// pinned buffer, and takes one each time that fills.
void run_with_host(const std::vector<Transfer>& transfers);

// Each is a copy. None waits whose side on the host is pinned and gapless.
void queue_with_host(const std::vector<Transfer>& transfers);

}  // namespace fastclone
