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

// Copies on one route, as steps that need no wait if they run in order. Where a layout or a type
// changes, torch would allocate for each, and might go through pageable memory. Here the device
// makes the change in one scratch buffer, which its stream lets each piece use in turn.
std::vector<Transfer> as_steps(const std::vector<Transfer>& copies) {
  std::vector<Transfer> steps, changed;
  std::vector<int64_t> sizes;
  for (const Transfer& t : copies) {
    const bool is_changed = !is_one_block(t) && is_in_reach_of_device(on_host(t));
    (is_changed ? changed : steps).push_back(t);
    if (is_changed) sizes.push_back(static_cast<int64_t>(on_host(t).nbytes()));
  }
  if (changed.empty()) return steps;
  const int64_t capacity =
      std::min(*std::max_element(sizes.begin(), sizes.end()), scratch_capacity(sizes));
  const at::Tensor scratch = new_flat(capacity, at::kByte, on_device(changed[0]).device());
  for (const Transfer& t : changed) {
    const at::Tensor& host = on_host(t);
    const int64_t most = capacity / host.element_size();
    for (int64_t first = 0; first < host.numel(); first += most) {
      const Layout piece = Layout::flat(std::min(most, host.numel() - first), host.scalar_type());
      const Stretch aside{piece.over(scratch.storage()), host.strides(), first};
      aside.add_reads(t.from, steps);
      aside.add_writes(t.to, steps);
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
};

// torch gathers a tensor with gaps on the device, and needs no wait if the host's is contiguous.
c10::DimVector staged_order(const at::Tensor& on_device) {
  return on_device.is_non_overlapping_and_dense() ? c10::DimVector(on_device.strides())
                                                  : c10::contiguous_strides(on_device.sizes());
}

// All are on one route. The buffer holds the types and the layouts that the device has.
void run_staged(const std::vector<Transfer>& transfers, std::vector<Transfer> direct) {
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
  const at::Tensor buffer =
      new_flat(static_cast<int64_t>(half * std::min<size_t>(2, pieces.size())), at::kByte, at::kCPU,
               /*pinned=*/true);

  std::vector<Load> loads(pieces.size());
  for (size_t n = 0; n < loads.size(); ++n) {
    for (const auto& [index, first_byte, nbytes, place] : pieces[n]) {
      const Transfer& whole = transfers[index];
      const int64_t size = on_device(whole).element_size(), first = first_byte / size,
                    count = nbytes / size;
      const int64_t offset = (static_cast<int64_t>(n % 2 * half) + place) / size;
      const Layout piece{{count}, {1}, offset, on_device(whole).scalar_type()};
      const c10::DimVector order = staged_order(on_device(whole));
      const Stretch staged{piece.over(buffer.storage()), order, first};
      std::vector<Transfer> for_host;
      staged.add_reads(whole.from, is_download ? loads[n].with_device : for_host);
      staged.add_writes(whole.to, is_download ? for_host : loads[n].with_device);
      for (const Transfer& t : for_host) loads[n].on_host.add(t.to, t.from, whole.change);
    }
  }
  auto& first = loads[0].with_device;
  first.insert(first.begin(), direct.begin(), direct.end());

  if (!is_download) loads[0].on_host.run();
  for (size_t n = 0; n < loads.size(); ++n) {
    // Going down, the host empties the other half. Going up, it fills it.
    const size_t other = is_download ? n - 1 : n + 1;
    run_and_wait(loads[n].with_device, [&] {
      if (other < loads.size()) loads[other].on_host.run();
    });
  }
  if (is_download) loads.back().on_host.run();
}

}  // namespace

void run_with_host(const std::vector<Transfer>& transfers) {
  if (transfers.size() == 1 && is_one_block(transfers[0])) {
    return void(transfers[0].to.copy_(transfers[0].from));
  }
  for_each_route(transfers, [](const std::vector<Transfer>& route) {
    std::vector<Transfer> direct, staged;
    for (const Transfer& t : route) {
      (is_bare(t) && is_in_reach_of_device(on_host(t)) ? direct : staged).push_back(t);
    }
    direct = as_steps(direct);
    staged.empty() ? run_and_wait(direct, [] {}) : run_staged(staged, std::move(direct));
  });
}

void queue_with_host(const std::vector<Transfer>& transfers) {
  for_each_route(transfers, [](const std::vector<Transfer>& route) { queue_all(as_steps(route)); });
}

}  // namespace fastclone
