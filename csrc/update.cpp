#include "update.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "plan.h"

namespace fastclone {
namespace {

enum class Verdict : char { kWrite, kSkip, kRepeat, kDoubtful };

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

Verdict judge(const at::Tensor& target, const at::Tensor& source) {
  if (!is_readable(target) || !is_readable(source) || target.sizes() != source.sizes()) {
    return Verdict::kDoubtful;
  }
  if (target.numel() == 0 || is_same_view(target, source)) return Verdict::kSkip;
  const bool writable = target.is_non_overlapping_and_dense() &&
                        (!target.is_inference() || c10::InferenceMode::is_enabled());
  return writable && (target.is_complex() || !source.is_complex()) ? Verdict::kWrite
                                                                   : Verdict::kDoubtful;
}

void mark_overlaps(at::TensorList targets, at::TensorList sources, std::vector<Verdict>& verdicts) {
  std::vector<Extent> extents;
  extents.reserve(2 * verdicts.size());
  const auto add = [&](const at::Tensor& tensor, size_t pair, bool written) {
    const char* begin = first_byte(tensor);
    if (tensor.numel()) extents.push_back({begin, begin + spanned_bytes(tensor), pair, written});
  };
  for (size_t i = 0; i < verdicts.size(); ++i) {
    if (verdicts[i] == Verdict::kDoubtful) continue;
    add(sources[i], i, false);
    if (verdicts[i] == Verdict::kWrite) add(targets[i], i, true);
  }
  std::sort(extents.begin(), extents.end(), [](const Extent& a, const Extent& b) {
    return a.begin != b.begin ? a.begin < b.begin : a.pair < b.pair;
  });
  // Of the extents seen so far, those that reach furthest.
  const Extent *write = nullptr, *read = nullptr;
  for (const Extent& extent : extents) {
    const size_t i = extent.pair;
    if (extent.written && write && is_same_view(targets[i], targets[write->pair]) &&
        is_same_view(sources[i], sources[write->pair])) {
      verdicts[i] = Verdict::kRepeat;
      continue;
    }
    for (const Extent* other : {write, extent.written ? read : nullptr}) {
      if (other && extent.begin < other->end) {
        verdicts[i] = verdicts[other->pair] = Verdict::kDoubtful;
      }
    }
    const Extent*& furthest = extent.written ? write : read;
    if (!furthest || extent.end > furthest->end) furthest = &extent;
  }
}

}  // namespace

Update::Update(at::TensorList targets, at::TensorList sources, size_t averaged, double weight) {
  TORCH_CHECK(targets.size() == sources.size(), "every target needs one source");
  std::vector<Verdict> verdicts(targets.size());
  for (size_t i = 0; i < targets.size(); ++i) {
    // A lazy clone gets memory of its own now, as it would on the write.
    if (is_readable(targets[i]) && is_plain(sources[i]) && !targets[i].is_alias_of(sources[i])) {
      targets[i].mutable_data_ptr();
    }
    verdicts[i] = judge(targets[i], sources[i]);
  }
  mark_overlaps(targets, sources, verdicts);

  written_.reserve(targets.size());
  for (size_t i = 0; i < targets.size(); ++i) {
    const at::Tensor &target = targets[i], &source = sources[i];
    if (verdicts[i] == Verdict::kSkip) continue;
    if (verdicts[i] == Verdict::kDoubtful) {
      simple_ = false;
      leftovers_.push_back(i);
      continue;
    }
    const bool copies =
        i >= averaged || weight == 1 || !(target.is_floating_point() || target.is_complex());
    if (!copies && weight == 0) continue;
    written_.push_back(target);
    if (verdicts[i] == Verdict::kRepeat) continue;
    if (copies) {
      transfers_.add_copy(target, source);
    } else if (is_common_float(target.scalar_type()) && Transfers::is_direct(target, source)) {
      transfers_.add_average(target, source, weight);
    } else {
      leftovers_.push_back(i);
    }
  }
}

void Update::run() const {
  for (const at::Tensor& target : written_) {
    if (!target.is_inference()) target.unsafeGetTensorImpl()->bump_version();
  }
  transfers_.run(Stores::kStreaming);
}

}  // namespace fastclone
