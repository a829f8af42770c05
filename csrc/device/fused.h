// Writes through torch's operators, on any device: few launches, on the current stream.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "schedule.h"

namespace fastclone {

// What a write does: moves the target `weight` of the way to the source, or exchanges the two.
struct Change {
  static Change copy() { return {1}; }
  static Change swap() { return {-1}; }
  bool is_copy() const { return weight == 1; }
  bool is_swap() const { return weight == -1; }

  double weight;
  // An element's counter for stochastic rounding is this plus its index in the target's storage.
  uint32_t counter = 0;
};

struct Transfer {
  at::Tensor to;
  at::Tensor from;
  Change change;
};

bool can_blend_fused(const at::Tensor& to, const at::Tensor& from);

// From this size on a launch costs nothing beside the copy, and a plain copy is the device's own
// memcpy, which a multi-tensor kernel does not match.
constexpr size_t kWorthOwnLaunch = size_t{16} << 20;

// The steps wait for a device only where the host takes part, and if `non_blocking` not then.
void schedule_fused(Schedule& schedule, const std::vector<Transfer>& transfers,
                    bool non_blocking = false);

// Schedules them, and runs the steps at once.
void run_fused(const std::vector<Transfer>& transfers);

// A piece of one of several gapless tensors, and its place in a scratch buffer. Both count
// elements.
struct Piece {
  size_t tensor;
  int64_t first, count, place;
};

// The elements from `first` on of a gapless tensor with the strides `order`, which `flat` holds.
// Another tensor of that shape has them in one run if it is laid out so, and else in a few blocks.
struct Stretch {
  void add_reads(const at::Tensor& from, std::vector<Transfer>& transfers) const;
  void add_writes(const at::Tensor& to, std::vector<Transfer>& transfers) const;

  at::Tensor flat;
  at::IntArrayRef order;
  int64_t first;
};

// Pieces start at multiples of this, which vectorised kernels need.
constexpr size_t kPieceAlignment = 64;

// How tensors of these sizes go through a scratch buffer of at most `capacity` elements: a list of
// pieces for each time that it is filled.
std::vector<std::vector<Piece>> split_into_loads(const std::vector<int64_t>& sizes,
                                                 int64_t capacity);

// The size of a scratch buffer on a device, for work on so many elements.
int64_t scratch_capacity(const std::vector<int64_t>& sizes);

// Sends CPU tensors down this path too, so that it can be tested without an accelerator.
void force_fused(bool forced);
bool is_fused_forced();

}  // namespace fastclone
