// A list of writes, done together: CPU memory is split over threads by bytes, the rest is fused.
#pragma once

#include <vector>

#include "fused.h"
#include "kernels.h"

namespace fastclone {

// Threads split a tensor only at multiples of this many bytes. torch's vector and scalar
// conversions give different NaN bits, so a split must not add a scalar tail.
constexpr size_t kSplitAlignment = 256;

class Transfers {
 public:
  // Whether the CPU kernels can write one to the other.
  static bool is_direct(const at::Tensor& to, const at::Tensor& from);

  // Names the untouched mapping that holds targets. Call it before adding them.
  void use_fresh_mapping(char* start, size_t nbytes);

  void reserve(size_t writes) { scattered_.reserve(writes); }
  void add_copy(const at::Tensor& to, const at::Tensor& from);
  // Both must be direct, and the target of a type that can be averaged.
  void add_average(const at::Tensor& to, const at::Tensor& from, double weight);

  // Finds the sources' memory anew, for when other code has run since they were added. False if a
  // storage has shrunk under its source.
  bool follow_sources();

  // Whether running takes long enough to let other Python threads work meanwhile.
  bool is_slow() const;

  // A small job ignores `method`. Needs no Python lock: every address was read beforehand.
  void run(Method method) const;

 private:
  struct Write {
    Span span;
    size_t position;  // of the first byte, on the line that tasks divide among them
    double weight;    // 1 is a copy
    c10::Storage target, source;
    size_t source_offset;
  };

  void add_direct(const at::Tensor& to, const at::Tensor& from, double weight);
  static void run_range(const std::vector<Write>& writes, size_t from, size_t to, Method method);

  char* mapping_ = nullptr;
  size_t mapping_size_ = 0;
  std::vector<Write> mapped_;
  std::vector<Write> scattered_;
  size_t scattered_size_ = 0;
  size_t most_elements_ = 0;
  std::vector<TensorPair> by_operators_;
};

}  // namespace fastclone
