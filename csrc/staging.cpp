#include "staging.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "pages.h"
#include "plan.h"
#include "transfers.h"

namespace fastclone {
namespace {

// The buffer has two halves: the host works on one while the device works on the other. torch's
// pinned allocator rounds up to a power of two, and keeps the block for the next call.
constexpr size_t kLeastHalf = size_t{1} << 20, kMostHalf = size_t{64} << 20;

const at::Tensor& on_device(const Transfer& t) { return t.to.is_cpu() ? t.from : t.to; }
const at::Tensor& on_host(const Transfer& t) { return t.to.is_cpu() ? t.to : t.from; }

bool is_bare(const Transfer& t) { return t.change.is_copy() && t.to.dtype() == t.from.dtype(); }

// The transfers are with one device, and run on its current stream while the host is in
// `meanwhile`.
template <typename Work>
void run_and_wait(const std::vector<Transfer>& transfers, Work meanwhile) {
  const at::Device device = on_device(transfers[0]).device();
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  try {
    for (const Transfer& t : transfers) t.to.copy_(t.from, /*non_blocking=*/true);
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

// All go one way, to or from one device. The buffer holds the types that the device has.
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
      const at::Tensor staged =
          Layout{{count}, {1}, offset, on_device(whole).scalar_type()}.over(buffer.storage());
      const at::Tensor to = flat_piece(whole.to, first, count),
                       from = flat_piece(whole.from, first, count);
      loads[n].with_device.push_back(
          {is_download ? staged : to, is_download ? from : staged, Change::copy()});
      loads[n].on_host.add(is_download ? to : staged, is_download ? staged : from, whole.change);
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
  if (transfers.size() == 1 && is_bare(transfers[0])) {
    return void(transfers[0].to.copy_(transfers[0].from));
  }
  std::vector<Transfer> pending = transfers;
  while (!pending.empty()) {
    const at::Device to = pending[0].to.device(), from = pending[0].from.device();
    std::vector<Transfer> direct, staged, later;
    for (const Transfer& t : pending) {
      if (t.to.device() != to || t.from.device() != from) {
        later.push_back(t);
      } else {
        (is_bare(t) && on_host(t).is_pinned() ? direct : staged).push_back(t);
      }
    }
    staged.empty() ? run_and_wait(direct, [] {}) : run_staged(staged, std::move(direct));
    pending = std::move(later);
  }
}

}  // namespace fastclone
