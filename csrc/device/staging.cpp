#include "staging.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "../memory/pages.h"
#include "../memory/plan.h"
#include "../ops/transfers.h"

namespace fastclone {
namespace {

// The buffer has two halves: the host works on one while the device works on the other. torch's
// pinned allocator rounds up to a power of two, and keeps the block for the next call.
constexpr size_t kLeastHalf = size_t{1} << 20, kMostHalf = size_t{64} << 20;

const at::Tensor& on_device(const Transfer& t) { return t.to.is_cpu() ? t.from : t.to; }
const at::Tensor& on_host(const Transfer& t) { return t.to.is_cpu() ? t.to : t.from; }

bool is_bare(const Transfer& t) { return t.change.is_copy() && t.to.dtype() == t.from.dtype(); }

bool is_one_block(const Transfer& t) { return is_bare(t) && are_dense_alike(t.to, t.from); }

bool is_in_reach_of_device(const at::Tensor& host) {
  return host.is_non_overlapping_and_dense() && host.is_pinned();
}

// Calls `work` with those that go one way, to or from one device.
template <typename Work>
void for_each_route(std::vector<Transfer> pending, Work work) {
  while (!pending.empty()) {
    const at::Device to = pending[0].to.device(), from = pending[0].from.device();
    std::vector<Transfer> now, later;
    for (Transfer& t : pending) {
      (t.to.device() == to && t.from.device() == from ? now : later).push_back(std::move(t));
    }
    work(now);
    pending = std::move(later);
  }
}

// The side of a copy that can be sent or received in flat pieces, if there is one.
const at::Tensor* flat_side(const Transfer& t) {
  if (t.to.is_cpu() || t.from.is_cpu()) {
    return is_in_reach_of_device(on_host(t)) ? &on_host(t) : nullptr;
  }
  if (t.to.is_non_overlapping_and_dense()) return &t.to;
  return t.from.is_non_overlapping_and_dense() ? &t.from : nullptr;
}

// Copies on one route, as bare ones that need no wait if they run in order. Where a layout or a
// type changes, torch would allocate for each, and might go through pageable memory. Here a device
// makes the change in the schedule's buffer, which its stream lets each piece use in turn.
std::vector<Transfer> without_temporaries(Schedule& schedule, const std::vector<Transfer>& copies) {
  std::vector<Transfer> steps;
  std::vector<std::pair<const Transfer*, const at::Tensor*>> changed;
  std::vector<int64_t> sizes;
  for (const Transfer& t : copies) {
    if (const at::Tensor* flat = is_one_block(t) ? nullptr : flat_side(t)) {
      changed.emplace_back(&t, flat);
      sizes.push_back(static_cast<int64_t>(flat->nbytes()));
    } else {
      steps.push_back(t);
    }
  }
  if (changed.empty()) return steps;
  const int64_t capacity =
      std::min(*std::max_element(sizes.begin(), sizes.end()), scratch_capacity(sizes));
  for (const auto& [t, flat] : changed) {
    const c10::Storage scratch =
        schedule.buffer((flat == &t->to ? t->from : t->to).device(), capacity);
    const int64_t most = capacity / flat->element_size();
    for (int64_t first = 0; first < flat->numel(); first += most) {
      const Layout piece = Layout::flat(std::min(most, flat->numel() - first), flat->scalar_type());
      const Stretch aside{piece.over(scratch), flat->strides(), first};
      aside.add_reads(t->from, steps);
      aside.add_writes(t->to, steps);
    }
  }
  return steps;
}

void queue_all(const std::vector<Transfer>& steps) {
  for (const Transfer& t : steps) t.to.copy_(t.from, /*non_blocking=*/true);
}

// The transfers are with one device, and run on its current stream while the host is in
// `meanwhile`.
template <typename Work>
void run_and_wait(const std::vector<Transfer>& transfers, Work meanwhile) {
  const at::Device device = on_device(transfers[0]).device();
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  try {
    queue_all(transfers);
    meanwhile();
  } catch (...) {
    // The host's memory may be freed next, and must not be written after that.
    stream.synchronize();
    throw;
  }
  stream.synchronize();
}

// One filling of half of the buffer.
struct Load {
  std::vector<Transfer> with_device;
  Transfers on_host;
  // The tensors on the host that a download writes.
  std::vector<at::Tensor> targets;
};

void run_loads(const std::vector<Load>& loads, bool is_download, FreshPages& fresh) {
  if (!is_download) loads[0].on_host.run();
  for (size_t n = 0; n < loads.size(); ++n) {
    // Going down, the host empties the other half. Going up, it fills it.
    const size_t other = is_download ? n - 1 : n + 1;
    run_and_wait(loads[n].with_device, [&] {
      if (other < loads.size()) loads[other].on_host.run();
      fresh.populate_for(loads[n].targets);
    });
  }
  if (is_download) loads.back().on_host.run();
}

// A tensor with gaps is gathered on the device.
c10::DimVector staged_order(const at::Tensor& on_device) {
  return on_device.is_non_overlapping_and_dense() ? c10::DimVector(on_device.strides())
                                                  : c10::contiguous_strides(on_device.sizes());
}

// All are on one route. The buffer holds the types and the layouts that the device has.
void schedule_staged(Schedule& schedule, const std::vector<Transfer>& transfers,
                     const std::vector<Transfer>& direct) {
  const bool is_download = transfers[0].to.is_cpu();
  std::vector<int64_t> sizes;
  size_t total = 0;
  for (const Transfer& transfer : transfers) {
    sizes.push_back(static_cast<int64_t>(on_device(transfer).nbytes()));
    total += round_up(sizes.back(), kPieceAlignment);
  }
  size_t half = kLeastHalf;
  while (half < kMostHalf && 6 * half < total) half *= 2;
  const auto pieces = split_into_loads(sizes, static_cast<int64_t>(half));
  const c10::Storage buffer = schedule.buffer(at::kCPU, half * std::min<size_t>(2, pieces.size()));

  std::vector<Load> loads(pieces.size());
  for (size_t n = 0; n < loads.size(); ++n) {
    for (const auto& [index, first_byte, nbytes, place] : pieces[n]) {
      const Transfer& whole = transfers[index];
      const int64_t size = on_device(whole).element_size(), first = first_byte / size,
                    count = nbytes / size;
      const int64_t offset = (static_cast<int64_t>(n % 2 * half) + place) / size;
      const Layout piece{{count}, {1}, offset, on_device(whole).scalar_type()};
      const c10::DimVector order = staged_order(on_device(whole));
      const Stretch staged{piece.over(buffer), order, first};
      std::vector<Transfer> for_host;
      staged.add_reads(whole.from, is_download ? loads[n].with_device : for_host);
      staged.add_writes(whole.to, is_download ? for_host : loads[n].with_device);
      for (const Transfer& t : for_host) {
        loads[n].on_host.add(t.to, t.from, whole.change);
        if (is_download) loads[n].targets.push_back(t.to);
      }
    }
    loads[n].with_device = without_temporaries(schedule, loads[n].with_device);
  }
  auto& first = loads[0].with_device;
  first.insert(first.begin(), direct.begin(), direct.end());
  schedule.add([loads = std::move(loads), is_download](FreshPages& fresh) {
    run_loads(loads, is_download, fresh);
  });
}

}  // namespace

void schedule_with_host(Schedule& schedule, std::vector<Transfer> transfers) {
  if (transfers.size() == 1 && is_one_block(transfers[0])) {
    return schedule.add([t = transfers[0]](FreshPages& fresh) {
      fresh.populate_for(on_host(t));
      t.to.copy_(t.from);
    });
  }
  for_each_route(std::move(transfers), [&](const std::vector<Transfer>& route) {
    std::vector<Transfer> direct, staged;
    for (const Transfer& t : route) {
      (is_bare(t) && is_in_reach_of_device(on_host(t)) ? direct : staged).push_back(t);
    }
    direct = without_temporaries(schedule, direct);
    if (!staged.empty()) return schedule_staged(schedule, staged, direct);
    schedule.add([direct = std::move(direct)](FreshPages&) { run_and_wait(direct, [] {}); });
  });
}

bool can_queue(const Transfer& t) {
  return t.change.is_copy() && (is_one_block(t) || is_in_reach_of_device(on_host(t)));
}

void schedule_queued(Schedule& schedule, std::vector<Transfer> copies) {
  for_each_route(std::move(copies), [&](const std::vector<Transfer>& route) {
    schedule.add([steps = without_temporaries(schedule, route)](FreshPages&) { queue_all(steps); });
  });
}

}  // namespace fastclone
