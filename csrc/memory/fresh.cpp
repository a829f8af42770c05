#include "fresh.h"

#include <algorithm>

#include "../cpu/threads.h"
#include "pages.h"
#include "plan.h"
#include "system.h"

namespace fastclone {

void FreshPages::populate_for(at::TensorList targets) {
  size_t end = 0, most_elements = 0;
  for (const at::Tensor& target : targets) {
    const size_t offset =
        reinterpret_cast<size_t>(first_byte(target)) - reinterpret_cast<size_t>(start_);
    if (offset >= nbytes_) continue;
    end = std::max(end, offset + spanned_bytes(target));
    most_elements = std::max<size_t>(most_elements, target.numel());
  }
  if (end <= populated_) return;
  const size_t stride = os::stride_of(nbytes_), nbytes = round_up(end, stride) - populated_;
  run_tasks({nbytes / stride, nbytes, most_elements}, [&](size_t task) {
    const size_t from = populated_ + task * stride;
    os::populate(start_ + from, std::min(stride, nbytes_ - from));
  });
  populated_ += nbytes;
}

}  // namespace fastclone
