// A list of writes, done together: CPU memory is split over threads by bytes, the rest is fused.
#pragma once

#include <algorithm>
#include <iterator>
#include <vector>

#include "../cpu/kernels.h"
#include "../device/fused.h"

namespace fastclone {

// Threads split a tensor only at multiples of this many bytes. torch's vector and scalar
// conversions give different NaN bits, so a split must not add a scalar tail.
constexpr size_t kSplitAlignment = 256;
// The most that a kernel is given at once, and a task where there is no mapping.
constexpr size_t kPiece = size_t{256} << 10;
// A smaller job is better left in cache for whoever reads it next.
constexpr size_t kBeyondCache = size_t{16} << 20;
// From here on, a job is worth letting other Python threads work meanwhile.
constexpr size_t kSlow = size_t{1} << 20;

class Transfers {
 public:
  // Whether the CPU kernels can write one to the other.
  static bool is_direct(const at::Tensor& to, const at::Tensor& from);

  // Whether `add` takes this change of two plain tensors of one shape.
  static bool can_do(const at::Tensor& to, const at::Tensor& from, Change change);

  // Names the untouched mapping that holds targets. Call it before adding them.
  void use_fresh_mapping(char* start, size_t nbytes);

  void reserve(size_t writes) { scattered_.reserve(writes); }
  void add(const at::Tensor& to, const at::Tensor& from, Change change = Change::copy());
  // For writes that are not direct, between aliases that nobody else holds.
  void add_by_operators(std::vector<Transfer> writes) {
    std::move(writes.begin(), writes.end(), std::back_inserter(by_operators_));
  }

  // Gives stochastic rounding other noise.
  void advance_counters(uint32_t distance);

  // Finds the sources' memory anew, for when other code has run since they were added. False if a
  // storage has shrunk under its source.
  bool follow_sources();

  bool is_slow() const;

  // Needs no Python lock: every address was read beforehand. `non_blocking` is as for Tensor.copy_.
  void run(bool non_blocking = false) const { run(schedule(non_blocking)); }

  // The same in two steps, of which only the first allocates memory on a device.
  Schedule schedule(bool non_blocking = false) const;
  void run(const Schedule& by_operators) const;

 private:
  struct Write {
    Span span;
    size_t position;  // of the first byte, on the line that tasks divide among them
    Change change;
    c10::Storage target, source;
    size_t source_offset;
  };

  void add_direct(const at::Tensor& to, const at::Tensor& from, Change change);
  static void run_range(const std::vector<Write>& writes, size_t from, size_t to, Target target);

  char* mapping_ = nullptr;
  size_t mapping_size_ = 0;
  std::vector<Write> mapped_;
  std::vector<Write> scattered_;
  size_t scattered_size_ = 0;
  size_t most_elements_ = 0;
  std::vector<Transfer> by_operators_;
};

}  // namespace fastclone
