// An untouched mapping that downloads fill from its start. Writes alone would fault its pages in
// one by one, and threads that met on a huge page would each zero one.
#pragma once

#include <ATen/core/Tensor.h>

namespace fastclone {

class FreshPages {
 public:
  FreshPages() = default;
  FreshPages(char* start, size_t nbytes) : start_(start), nbytes_(nbytes) {}

  // Faults the mapping in, on all threads, up to the end of the last target that lies in it.
  void populate_for(at::TensorList targets);

  size_t populated() const { return populated_; }

 private:
  char* start_ = nullptr;
  size_t nbytes_ = 0, populated_ = 0;
};

}  // namespace fastclone
