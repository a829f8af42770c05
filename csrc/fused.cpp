#include "fused.h"

#include <ATen/ops/_foreach_copy_ops.h>

#include <algorithm>
#include <atomic>

#include "plan.h"

namespace fastclone {
namespace {

// From this size on a launch costs nothing beside the copy, and a plain copy is the device's own
// memcpy, which a multi-tensor kernel does not match.
constexpr size_t kWorthOwnLaunch = size_t{16} << 20;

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

// One pair that fails _foreach_copy_'s checks sends its whole list down the per-tensor path.
bool is_fusable(const TensorPair& pair) {
  return pair.to.device() == pair.from.device() && pair.to.nbytes() < kWorthOwnLaunch &&
         pair.to.is_non_overlapping_and_dense() && pair.to.strides() == pair.from.strides() &&
         (pair.to.dtype() == pair.from.dtype() ||
          (is_common_float(pair.to.scalar_type()) && is_common_float(pair.from.scalar_type())));
}

// Any other transfer goes through a temporary, which torch does not wait for unless it blocks.
bool is_plain_host_transfer(const TensorPair& pair) {
  return pair.to.is_cpu() != pair.from.is_cpu() && pair.to.dtype() == pair.from.dtype() &&
         are_dense_alike(pair.to, pair.from);
}

struct Group {
  std::vector<at::Tensor> to;
  std::vector<at::Tensor> from;
};

// Adds the pair to the group whose first pair it is `alike`, or to a new one.
template <typename Alike>
void join(std::vector<Group>& groups, const TensorPair& pair, Alike alike) {
  auto group = std::find_if(groups.begin(), groups.end(), [&](const Group& g) {
    return alike(g.to[0], pair.to) && alike(g.from[0], pair.from);
  });
  if (group == groups.end()) group = groups.emplace(groups.end());
  group->to.push_back(pair.to);
  group->from.push_back(pair.from);
}

}  // namespace

void copy_fused(const std::vector<TensorPair>& pairs) {
  std::vector<Group> fused, with_host;
  for (const TensorPair& pair : pairs) {
    if (is_fusable(pair)) {
      const bool casts = pair.to.dtype() != pair.from.dtype();
      join(fused, casts ? pair : TensorPair{as_bits(pair.to), as_bits(pair.from)},
           [](const at::Tensor& a, const at::Tensor& b) {
             return a.device() == b.device() && a.dtype() == b.dtype();
           });
    } else if (is_plain_host_transfer(pair)) {
      join(with_host, pair,
           [](const at::Tensor& a, const at::Tensor& b) { return a.device() == b.device(); });
    } else {
      pair.to.copy_(pair.from);
    }
  }
  for (const Group& group : fused) {
    at::_ops::_foreach_copy_::call(group.to, group.from, /*non_blocking=*/false);
  }
  // A device's transfers run in order on its current stream, so waiting for the last is enough.
  for (const Group& group : with_host) {
    for (size_t i = 0; i < group.to.size(); ++i) {
      group.to[i].copy_(group.from[i], /*non_blocking=*/i + 1 < group.to.size());
    }
  }
}

void force_fused(bool forced) { fused_forced = forced; }

bool is_fused_forced() { return fused_forced; }

}  // namespace fastclone
