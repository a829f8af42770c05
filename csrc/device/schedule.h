// Steps that are listed first and run afterwards. Listing them allocates all of their scratch, so
// running out of memory never leaves a write half done.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "../memory/fresh.h"

namespace fastclone {

class Schedule {
 public:
  // A step is given the untouched mapping in which its targets may lie.
  using Step = std::function<void(FreshPages&)>;

  void add(Step step) { steps_.push_back(std::move(step)); }

  // At least so many bytes on a device, or pinned on the host. Steps take turns with one buffer, so
  // none may count on what an earlier step has left in it.
  c10::Storage buffer(at::Device device, size_t nbytes);

  void run(FreshPages& fresh) const {
    for (const Step& step : steps_) step(fresh);
  }

 private:
  std::vector<Step> steps_;
  std::vector<c10::Storage> buffers_;
};

}  // namespace fastclone
