#include "fused.h"

#include <ATen/ops/_foreach_copy_ops.h>

#include <algorithm>
#include <atomic>

namespace fastclone {
namespace {

// From this size on a launch costs nothing beside the copy, and a plain copy is the device's own
// memcpy, which a multi-tensor kernel does not match.
constexpr size_t kWorthOwnLaunch = size_t{16} << 20;

std::atomic<bool> fused_forced{false};

// One pair that fails _foreach_copy_'s checks sends its whole list down the per-tensor path.
bool is_fusable(const TensorPair& pair) {
  const auto has_kernel = [](at::ScalarType type) {
    return type <= at::kBFloat16 && type != at::kComplexHalf;
  };
  const auto is_real_float = [](const at::Tensor& t) { return t.is_floating_point(); };
  return pair.to.device() == pair.from.device() && pair.to.nbytes() < kWorthOwnLaunch &&
         pair.to.is_non_overlapping_and_dense() && pair.to.strides() == pair.from.strides() &&
         has_kernel(pair.to.scalar_type()) && has_kernel(pair.from.scalar_type()) &&
         (pair.to.dtype() == pair.from.dtype() ||
          (is_real_float(pair.to) && is_real_float(pair.from)));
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
      join(fused, pair, [](const at::Tensor& a, const at::Tensor& b) {
        return a.device() == b.device() && a.dtype() == b.dtype();
      });
    } else if (pair.to.is_cpu() != pair.from.is_cpu()) {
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
