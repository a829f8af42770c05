#include "overlap.h"

#include <algorithm>

namespace fastclone {

std::optional<Range> storage_range(const at::Tensor& tensor) {
  const c10::DispatchKeySet hiding({c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
                                    c10::DispatchKey::FuncTorchGradWrapper,
                                    c10::DispatchKey::FuncTorchBatched});
  if (!tensor.has_storage() || tensor.key_set().has_any(hiding)) return {};
  if (tensor.is_meta()) {
    // A meta tensor has no memory, so the address of its StorageImpl stands for that.
    const auto* record = reinterpret_cast<const char*>(tensor.storage().unsafeGetStorageImpl());
    return Range{record, record + 1};
  }
  if (!(tensor.is_cpu() || tensor.is_cuda() || tensor.is_xpu())) return {};
  const char* begin = static_cast<const char*>(tensor.storage().data());
  return Range{begin, begin ? begin + tensor.storage().nbytes() : begin};
}

std::vector<size_t> may_overlap(const std::vector<std::optional<Range>>& ranges) {
  std::vector<std::pair<Range, size_t>> sorted;
  sorted.reserve(ranges.size());
  std::vector<size_t> found;
  for (size_t i = 0; i < ranges.size(); ++i) {
    if (!ranges[i]) {
      found.push_back(i);
    } else if (ranges[i]->begin != ranges[i]->end) {
      sorted.emplace_back(*ranges[i], i);
    }
  }
  std::sort(sorted.begin(), sorted.end(),
            [](const auto& a, const auto& b) { return a.first.begin < b.first.begin; });
  const char* reach = nullptr;
  for (size_t i = 0; i < sorted.size(); ++i) {
    const auto [begin, end] = sorted[i].first;
    if (begin < reach || (i + 1 < sorted.size() && sorted[i + 1].first.begin < end)) {
      found.push_back(sorted[i].second);
    }
    reach = std::max(reach, end);
  }
  std::sort(found.begin(), found.end());
  return found;
}

}  // namespace fastclone
