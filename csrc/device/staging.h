// Transfers between a device and the host, or two devices, with as few waits as can be.
#pragma once

#include "fused.h"

namespace fastclone {

// Each is a copy, or an average into the host, and all are complete after their steps. Pinned
// memory takes one wait for each device. Pageable memory would take one for each tensor, so it goes
// through a pinned buffer, and takes one each time that fills.
void schedule_with_host(Schedule& schedule, std::vector<Transfer> transfers);

// Whether a transfer with the host is a copy that a device can make alone, with no temporary.
bool can_queue(const Transfer& transfer);

// Each is such a copy, or one between two devices. Only pageable memory takes a wait.
void schedule_queued(Schedule& schedule, std::vector<Transfer> copies);

}  // namespace fastclone
