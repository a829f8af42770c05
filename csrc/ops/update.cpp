#include "update.h"

#include "../memory/plan.h"

namespace fastclone {
namespace {

// Both must be readable.
Verdict judge(const at::Tensor& target, const at::Tensor& source, Change change) {
  if (target.sizes() != source.sizes()) return Verdict::kDoubtful;
  if (change.is_swap() && target.dtype() != source.dtype()) return Verdict::kDoubtful;
  if (target.numel() == 0 || is_same_view(target, source)) return Verdict::kSkip;
  const bool fits = is_writable(target) && (target.is_complex() || !source.is_complex());
  return fits && (!change.is_swap() || is_writable(source)) ? Verdict::kWrite : Verdict::kDoubtful;
}

}  // namespace

Update::Update(size_t count, TensorAt targets, TensorAt sources, size_t changed, Change change,
               bool has_kernel)
    : changed_(changed), change_(change), has_kernel_(has_kernel) {
  std::vector<Verdict> verdicts(count);
  Ties ties(count, targets, sources);
  written_.reserve(count);
  transfers_.reserve(count);
  // One pass, on the assumption that nothing overlaps.
  bool moved = false;
  for (size_t i = 0; i < count; ++i) {
    prefetch_after(i, count, targets);
    prefetch_after(i, count, sources);
    const at::Tensor &target = targets(i), &source = sources(i);
    const bool are_readable = is_readable(target) && is_readable(source);
    if (are_readable && !target.storage().is_alias_of(source.storage())) {
      moved |= materialise(target);
      if (change.is_swap()) moved |= materialise(source);
    }
    verdicts[i] = are_readable ? judge(target, source, change) : Verdict::kDoubtful;
    if (verdicts[i] != Verdict::kDoubtful && target.numel() > 0) {
      const bool is_written = verdicts[i] == Verdict::kWrite;
      ties.add_source(i, is_written && change.is_swap());
      if (is_written) ties.add_target(i);
    }
    add(i, target, source, verdicts[i]);
  }
  if (moved) {
    *this = Update(count, targets, sources, changed, change, has_kernel);
    return;
  }
  if (!ties.resolve(verdicts, [&](size_t i) { return change_of(i, targets(i)).is_copy(); })) return;

  transfers_ = {}, tables_ = {};
  written_.clear(), doubtful_.clear(), leftovers_.clear(), unaveraged_.clear(),
      first_rounded_.reset();
  for (const auto& [i, parts] : ties.averaged_parts()) {
    if (verdicts[i] != Verdict::kWrite) continue;
    // It is copied between those parts alone.
    verdicts[i] = Verdict::kRepeat;
    const at::Tensor& target = targets(i);
    const auto element = [&](const char* at) {
      return (at - first_byte(target)) / target.element_size();
    };
    int64_t first = 0;
    for (size_t n = 0; n <= parts.size(); ++n) {
      const int64_t length = (n < parts.size() ? element(parts[n].begin) : target.numel()) - first;
      transfers_.add(flat_piece(target, first, length), flat_piece(sources(i), first, length));
      if (n < parts.size()) first = element(parts[n].end);
    }
  }
  for (size_t i = 0; i < count; ++i) add(i, targets(i), sources(i), verdicts[i]);
}

Change Update::change_of(size_t index, const at::Tensor& target) const {
  const bool applies = change_.is_swap() || target.is_floating_point() || target.is_complex();
  return index < changed_ && applies ? change_ : Change::copy();
}

void Update::add(size_t index, const at::Tensor& target, const at::Tensor& source,
                 Verdict verdict) {
  if (verdict == Verdict::kSkip) return;
  if (verdict == Verdict::kDoubtful) {
    doubtful_.push_back(index);
    return leftovers_.push_back(index);
  }
  Change change = change_of(index, target);
  if (index < changed_ && change.weight != change_.weight) unaveraged_.push_back(index);
  if (change.weight == 0) return;
  written_.push_back(target.unsafeGetTensorImpl());
  if (change.is_swap()) written_.push_back(source.unsafeGetTensorImpl());
  if (verdict == Verdict::kRepeat) return;
  if (target.itemsize() == 2 && !change.is_copy() && !change.is_swap()) {
    change.counter = scramble(index) - static_cast<uint32_t>(target.storage_offset());
    first_rounded_ = first_rounded_.value_or(index);
  }
  if (has_kernel_ && Tables::can_take(target, source, change)) {
    tables_.add(target, source, change);
  } else if (Transfers::can_do(target, source, change)) {
    transfers_.add(target, source, change);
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
