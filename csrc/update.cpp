#include "update.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "plan.h"
#include "prefetch.h"

namespace fastclone {
namespace {

using Verdict = Update::Verdict;

struct Extent {
  const char* begin;
  const char* end;
  size_t pair;
  bool written;
};

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return first_byte(a) == first_byte(b) && a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         a.strides() == b.strides() && a.device() == b.device();
}

// Both must be readable.
Verdict judge(const at::Tensor& target, const at::Tensor& source) {
  if (target.sizes() != source.sizes()) return Verdict::kDoubtful;
  if (target.numel() == 0 || is_same_view(target, source)) return Verdict::kSkip;
  const bool writable = target.is_non_overlapping_and_dense() &&
                        (!target.is_inference() || c10::InferenceMode::is_enabled());
  return writable && (target.is_complex() || !source.is_complex()) ? Verdict::kWrite
                                                                   : Verdict::kDoubtful;
}

Extent extent_of(const at::Tensor& tensor, size_t pair, bool written) {
  const char* begin = first_byte(tensor);
  return {begin, begin + spanned_bytes(tensor), pair, written};
}

// Returns whether there was any.
bool mark_overlaps(std::vector<Extent>& extents, Update::Tensors targets, Update::Tensors sources,
                   std::vector<Verdict>& verdicts) {
  std::sort(extents.begin(), extents.end(), [](const Extent& a, const Extent& b) {
    return a.begin != b.begin ? a.begin < b.begin : a.pair < b.pair;
  });
  bool found = false;
  // Of the extents seen so far, those that reach furthest.
  const Extent *write = nullptr, *read = nullptr;
  for (const Extent& extent : extents) {
    const size_t i = extent.pair;
    if (extent.written && write && extent.begin == write->begin &&
        is_same_view(targets(i), targets(write->pair)) &&
        is_same_view(sources(i), sources(write->pair))) {
      verdicts[i] = Verdict::kRepeat;
      found = true;
      continue;
    }
    for (const Extent* other : {write, extent.written ? read : nullptr}) {
      if (other && extent.begin < other->end) {
        verdicts[i] = verdicts[other->pair] = Verdict::kDoubtful;
        found = true;
      }
    }
    const Extent*& furthest = extent.written ? write : read;
    if (!furthest || extent.end > furthest->end) furthest = &extent;
  }
  return found;
}

void prefetch_after(size_t index, size_t count, Update::Tensors tensors) {
  const auto ahead = [&](size_t steps) { return tensors(index + steps).unsafeGetTensorImpl(); };
  if (index + 2 * kLookAhead < count) prefetch(ahead(2 * kLookAhead));
  if (index + kLookAhead < count)
    prefetch(ahead(kLookAhead)->unsafe_storage().unsafeGetStorageImpl());
}

}  // namespace

Update::Update(size_t count, Tensors targets, Tensors sources, size_t averaged, double weight)
    : averaged_(averaged), weight_(weight) {
  std::vector<Verdict> verdicts(count);
  std::vector<Extent> extents;
  extents.reserve(2 * count);
  written_.reserve(count);
  transfers_.reserve(count);
  // One pass, on the assumption that nothing overlaps.
  bool moved = false;
  for (size_t i = 0; i < count; ++i) {
    prefetch_after(i, count, targets);
    prefetch_after(i, count, sources);
    const at::Tensor &target = targets(i), &source = sources(i);
    const bool are_readable = is_readable(target) && is_readable(source);
    // A lazy clone gets memory of its own now, as it would on the write.
    if (are_readable && !target.storage().is_alias_of(source.storage())) {
      const char* before = first_byte(target);
      moved |= target.mutable_data_ptr() != before;
    }
    verdicts[i] = are_readable ? judge(target, source) : Verdict::kDoubtful;
    if (verdicts[i] != Verdict::kDoubtful && target.numel() > 0) {
      extents.push_back(extent_of(source, i, false));
      if (verdicts[i] == Verdict::kWrite) extents.push_back(extent_of(target, i, true));
    }
    add(i, target, source, verdicts[i]);
  }
  if (moved) {
    *this = Update(count, targets, sources, averaged, weight);
  } else if (mark_overlaps(extents, targets, sources, verdicts)) {
    transfers_ = {};
    written_.clear();
    leftovers_.clear();
    for (size_t i = 0; i < count; ++i) add(i, targets(i), sources(i), verdicts[i]);
  }
}

void Update::add(size_t index, const at::Tensor& target, const at::Tensor& source,
                 Verdict verdict) {
  if (verdict == Verdict::kSkip) return;
  if (verdict == Verdict::kDoubtful) {
    simple_ = false;
    return leftovers_.push_back(index);
  }
  const bool copies =
      index >= averaged_ || weight_ == 1 || !(target.is_floating_point() || target.is_complex());
  if (!copies && weight_ == 0) return;
  written_.push_back(target.unsafeGetTensorImpl());
  if (verdict == Verdict::kRepeat) return;
  if (copies) {
    transfers_.add_copy(target, source);
  } else if (is_common_float(target.scalar_type()) && Transfers::is_direct(target, source)) {
    transfers_.add_average(target, source, weight_);
  } else {
    leftovers_.push_back(index);
  }
}

void Update::bump_versions() const {
  for (c10::TensorImpl* target : written_) {
    if (!target->is_inference()) target->bump_version();
  }
}

}  // namespace fastclone
