#include "schedule.h"

#include "../memory/plan.h"

namespace fastclone {

c10::Storage Schedule::buffer(at::Device device, size_t nbytes) {
  size_t largest = 0;
  for (const c10::Storage& known : buffers_) {
    if (known.device() != device) continue;
    if (known.nbytes() >= nbytes) return known;
    largest = known.nbytes();
  }
  // Earlier steps keep the smaller buffers. Doubling bounds their sum.
  const auto size = static_cast<int64_t>(std::max(nbytes, 2 * largest));
  return buffers_.emplace_back(new_flat(size, at::kByte, device, device.is_cpu()).storage());
}

}  // namespace fastclone
