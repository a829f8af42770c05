#include "fused.h"

#include <ATen/ops/_foreach_add_ops.h>
#include <ATen/ops/_foreach_copy_ops.h>
#include <ATen/ops/_foreach_mul_ops.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>

#include "../cpu/strided.h"
#include "../memory/pages.h"
#include "../memory/plan.h"
#include "staging.h"

namespace fastclone {
namespace {

using Tensors = std::vector<at::Tensor>;

std::atomic<bool> fused_forced{false};

// The multi-tensor kernel takes 16-bit floats through float, which rewrites NaNs, and has no
// version for some types. Integers of the same width have neither fault.
at::Tensor as_bits(const at::Tensor& tensor) {
  Layout layout = Layout::of(tensor);
  for (const at::ScalarType integer : {at::kByte, at::kShort, at::kInt, at::kLong}) {
    if (c10::elementSize(integer) == tensor.itemsize()) layout.dtype = integer;
  }
  return layout.over(tensor.storage());
}

bool are_alike(const at::Tensor& a, const at::Tensor& b) {
  return a.device() == b.device() && a.dtype() == b.dtype();
}

bool needs_scratch(const Transfer& t) {
  if (t.change.is_copy()) return false;
  return t.change.is_swap() || !are_alike(t.to, t.from) || !are_dense_alike(t.to, t.from);
}

// Transfers that one fused call can take: one pair that fails its checks would send the whole list
// down the per-tensor path.
struct Group {
  Tensors to, from;
  Change change;
  bool has_scratch;

  std::vector<int64_t> sizes() const {
    std::vector<int64_t> all;
    for (const at::Tensor& tensor : to) all.push_back(tensor.numel());
    return all;
  }

  bool takes(const Transfer& t) const {
    return are_alike(to[0], t.to) && are_alike(from[0], t.from) &&
           change.weight == t.change.weight && has_scratch == needs_scratch(t);
  }
};

void join(std::vector<Group>& groups, Transfer transfer) {
  if (transfer.to.strides() != transfer.from.strides() &&
      are_dense_alike(transfer.to, transfer.from)) {
    // They differ only where a dimension has one element.
    transfer.to = flat_piece(transfer.to, 0, transfer.to.numel());
    transfer.from = flat_piece(transfer.from, 0, transfer.from.numel());
  }
  auto group =
      std::find_if(groups.begin(), groups.end(), [&](const Group& g) { return g.takes(transfer); });
  if (group == groups.end()) {
    group = groups.insert(group, {{}, {}, transfer.change, needs_scratch(transfer)});
  }
  group->to.push_back(std::move(transfer.to));
  group->from.push_back(std::move(transfer.from));
}

void copy_all(const Tensors& to, const Tensors& from) {
  at::_ops::_foreach_copy_::call(to, from, /*non_blocking=*/false);
}

// lerp turns equal infinities into NaN, so this scales and adds instead. Equal finite values stay
// as they are too: the two factors sum to exactly 1, and the add is fused with its multiplication,
// so it undoes the rounding of the scaling, which is under half a unit or a tie to an even number.
template <typename T>
void blend_wide(const Tensors& to, const Tensors& from, double weight) {
  const T larger = static_cast<T>(std::max(weight, 1 - weight));
  // Not 0, which would turn an infinity into NaN as well.
  const double least = std::numeric_limits<T>::denorm_min();
  const double smaller = larger < 1 ? 1 - larger : std::max(least, std::min(weight, 1 - weight));
  at::_ops::_foreach_mul__Scalar::call(to, weight > 0.5 ? smaller : larger);
  at::_ops::_foreach_add__List::call(to, from, weight > 0.5 ? larger : smaller);
}

void blend_all(const Tensors& to, const Tensors& from, double weight) {
  (to[0].scalar_type() == at::kFloat ? blend_wide<float> : blend_wide<double>)(to, from, weight);
}

// Two lists that one fused call takes as they are.
void schedule_lists(Schedule& schedule, Tensors to, Tensors from, Change change) {
  schedule.add([to = std::move(to), from = std::move(from), change](FreshPages&) {
    change.is_copy() ? copy_all(to, from) : blend_all(to, from, change.weight);
  });
}

// The scratch buffer holds each piece in its target's layout.
void schedule_load(Schedule& schedule, const Group& group, const at::Tensor& scratch,
                   const std::vector<Piece>& load) {
  const bool is_swap = group.change.is_swap();
  Tensors to, spare;
  std::vector<Transfer> arrivals, departures;
  for (const auto& [tensor, first, count, place] : load) {
    const at::IntArrayRef order = group.to[tensor].strides();
    const Stretch ours{flat_piece(group.to[tensor], first, count), order, first};
    const Stretch aside{flat_piece(scratch, place, count), order, first};
    to.push_back(ours.flat), spare.push_back(aside.flat);
    (is_swap ? ours : aside).add_reads(group.from[tensor], arrivals);
    if (is_swap) aside.add_writes(group.from[tensor], departures);
  }
  if (is_swap) schedule_lists(schedule, spare, to, Change::copy());
  schedule_fused(schedule, arrivals);
  if (is_swap) return schedule_fused(schedule, departures);
  schedule_lists(schedule, std::move(to), std::move(spare), group.change);
}

void schedule_group(Schedule& schedule, Group group) {
  if (!group.has_scratch) {
    return schedule_lists(schedule, std::move(group.to), std::move(group.from), group.change);
  }
  // Not the schedule's buffer, which the arrivals may pass through.
  const std::vector<int64_t> sizes = group.sizes();
  const at::Tensor scratch =
      new_flat(scratch_capacity(sizes), group.to[0].scalar_type(), group.to[0].device());
  for (const auto& load : split_into_loads(sizes, scratch.numel())) {
    schedule_load(schedule, group, scratch, load);
  }
}

bool is_fusable_copy(const at::Tensor& to, const at::Tensor& from) {
  return are_dense_alike(to, from) && to.nbytes() < kWorthOwnLaunch &&
         (to.dtype() == from.dtype() ||
          (is_common_float(to.scalar_type()) && is_common_float(from.scalar_type())));
}

bool is_blend_for_cpu_kernel(const at::Tensor& to, const at::Tensor& from) {
  return to.is_cpu() && from.is_cpu() && !(is_fused_forced() && to.is_non_overlapping_and_dense());
}

bool has_order(const at::Tensor& tensor, at::IntArrayRef order) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != order[dim]) return false;
  }
  return true;
}

// The largest block of `tensor` that starts at element `at` in `order`, and has no more than `most`
// elements, which follow one another in that order.
at::Tensor block_at(const at::Tensor& tensor, at::IntArrayRef order, int64_t at, int64_t most) {
  Layout block = Layout::of(tensor);
  int64_t step = 1;
  for (size_t dim = 0; dim < order.size(); ++dim) {
    const bool fits = block.sizes[dim] > 1 && at % order[dim] == 0 && order[dim] <= most;
    if (fits) step = std::max(step, order[dim]);
  }
  for (size_t dim = 0; dim < order.size(); ++dim) {
    int64_t& size = block.sizes[dim];
    if (size == 1 || order[dim] < step) continue;
    const int64_t index = at / order[dim] % size;
    block.offset += index * block.strides[dim];
    size = order[dim] == step ? std::min(size - index, most / step) : 1;
  }
  return block.over(tensor.storage());
}

}  // namespace

void Stretch::add_reads(const at::Tensor& from, std::vector<Transfer>& transfers) const {
  if (has_order(from, order)) {
    return transfers.push_back({flat, flat_piece(from, first, flat.numel()), Change::copy()});
  }
  for (int64_t done = 0; done < flat.numel(); done += transfers.back().to.numel()) {
    const at::Tensor block = block_at(from, order, first + done, flat.numel() - done);
    const Layout ours{{block.sizes().begin(), block.sizes().end()},
                      {order.begin(), order.end()},
                      flat.storage_offset() + done,
                      flat.scalar_type()};
    transfers.push_back({ours.over(flat.storage()), block, Change::copy()});
  }
}

void Stretch::add_writes(const at::Tensor& to, std::vector<Transfer>& transfers) const {
  size_t n = transfers.size();
  add_reads(to, transfers);
  for (; n < transfers.size(); ++n) std::swap(transfers[n].to, transfers[n].from);
}

bool can_blend_fused(const at::Tensor& to, const at::Tensor& from) {
  const bool is_on_arrival = to.is_cpu() && !from.is_cpu() && !is_fused_forced();
  // No fused operator rounds stochastically, as 16 bits need.
  return is_on_arrival || (to.is_non_overlapping_and_dense() && to.itemsize() > 2);
}

void schedule_fused(Schedule& schedule, const std::vector<Transfer>& transfers, bool non_blocking) {
  std::vector<Group> groups;
  std::vector<Transfer> with_host, queued;
  for (const Transfer& transfer : transfers) {
    const auto& [to, from, change] = transfer;
    const bool crosses = to.is_cpu() != from.is_cpu();
    if (crosses && (change.is_copy() || to.is_cpu())) {
      (non_blocking && can_queue(transfer) ? queued : with_host).push_back(transfer);
    } else if (change.is_copy() && to.device() != from.device()) {
      queued.push_back(transfer);
    } else if (change.is_copy() && !is_fusable_copy(to, from)) {
      schedule.add([transfer](FreshPages&) { transfer.to.copy_(transfer.from); });
    } else if (!change.is_copy() && !change.is_swap() && is_blend_for_cpu_kernel(to, from)) {
      schedule.add([t = transfer](FreshPages&) { blend_strided(t.to, t.from, t.change); });
    } else if (to.dtype() == from.dtype() && (change.is_copy() || change.is_swap())) {
      join(groups, {as_bits(to), as_bits(from), change});
    } else {
      join(groups, transfer);
    }
  }
  for (Group& group : groups) schedule_group(schedule, std::move(group));
  schedule_queued(schedule, std::move(queued));
  schedule_with_host(schedule, std::move(with_host));
}

void run_fused(const std::vector<Transfer>& transfers) {
  Schedule schedule;
  schedule_fused(schedule, transfers);
  FreshPages none;
  schedule.run(none);
}

std::vector<std::vector<Piece>> split_into_loads(const std::vector<int64_t>& sizes,
                                                 int64_t capacity) {
  std::vector<std::vector<Piece>> loads;
  int64_t place = capacity;
  for (size_t tensor = 0; tensor < sizes.size(); ++tensor) {
    for (int64_t first = 0; first < sizes[tensor];) {
      if (place >= capacity) loads.emplace_back(), place = 0;
      const int64_t count = std::min(sizes[tensor] - first, capacity - place);
      loads.back().push_back({tensor, first, count, place});
      first += count;
      place = static_cast<int64_t>(round_up(place + count, kPieceAlignment));
    }
  }
  return loads;
}

int64_t scratch_capacity(const std::vector<int64_t>& sizes) {
  // Large enough to need few launches, and small enough not to matter beside the model.
  constexpr size_t kLoads = 8, kLeast = size_t{1} << 18, kMost = size_t{1} << 24;
  size_t total = 0;
  for (const int64_t size : sizes) total += round_up(size, kPieceAlignment);
  const size_t share = round_up(total / kLoads + 1, kPieceAlignment);
  return static_cast<int64_t>(std::min(total, std::clamp(share, kLeast, kMost)));
}

void force_fused(bool forced) { fused_forced = forced; }

bool is_fused_forced() { return fused_forced; }

}  // namespace fastclone
