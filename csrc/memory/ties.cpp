#include "ties.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "../cpu/prefetch.h"
#include "plan.h"

namespace fastclone {
namespace {

Range range_of(const at::Tensor& tensor) {
  const char* begin = first_byte(tensor);
  return {begin, begin + spanned_bytes(tensor)};
}

// A tensor seen as rows: `pitch` bytes from one row to the next, and `width` bytes in each.
struct Rows {
  explicit Rows(const at::Tensor& tensor) {
    c10::SmallVector<std::pair<int64_t, int64_t>, 5> dims;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (tensor.size(dim) > 1) dims.emplace_back(tensor.stride(dim), tensor.size(dim));
    }
    std::sort(dims.begin(), dims.end());
    int64_t reach = tensor.element_size();
    for (const auto& [stride, size] : dims) {
      pitch = stride * tensor.element_size();
      width = reach;
      repeats_elements |= pitch < reach;
      reach += pitch * (size - 1);
    }
  }

  int64_t pitch = 0, width = 0;
  bool repeats_elements = false;
};

}  // namespace

void prefetch_after(size_t index, size_t count, TensorAt tensors) {
  const auto ahead = [&](size_t steps) { return tensors(index + steps).unsafeGetTensorImpl(); };
  if (index + 2 * kLookAhead < count) prefetch(ahead(2 * kLookAhead));
  if (index + kLookAhead < count)
    prefetch(ahead(kLookAhead)->unsafe_storage().unsafeGetStorageImpl());
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return first_byte(a) == first_byte(b) && a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         a.strides() == b.strides() && a.device() == b.device();
}

bool is_writable(const at::Tensor& target) {
  return (target.is_non_overlapping_and_dense() || !Rows(target).repeats_elements) &&
         (!target.is_inference() || c10::InferenceMode::is_enabled());
}

bool materialise(const at::Tensor& tensor) {
  const char* before = first_byte(tensor);
  return tensor.mutable_data_ptr() != before;
}

void Ties::add_source(size_t pair, bool is_written) {
  extents_.push_back({range_of(sources_(pair)), static_cast<uint32_t>(pair), true, is_written});
}

void Ties::add_target(size_t pair) {
  extents_.push_back({range_of(targets_(pair)), static_cast<uint32_t>(pair), false, true});
}

const at::Tensor& Ties::tensor_of(const Extent& extent) const {
  return extent.is_source ? sources_(extent.pair) : targets_(extent.pair);
}

// Whether one pair lies in the same way within another, on both sides.
bool Ties::is_part_of(size_t inner, size_t outer) const {
  const at::Tensor &to = targets_(inner), &from = sources_(inner);
  const at::Tensor &all_to = targets_(outer), &all_from = sources_(outer);
  if (is_same_view(to, all_to) && is_same_view(from, all_from)) return true;
  const Range part = range_of(to), whole = range_of(all_to);
  const auto offset = [](const at::Tensor& a, const at::Tensor& b) {
    const ptrdiff_t bytes = first_byte(a) - first_byte(b);
    return a.dtype() == b.dtype() && bytes % a.element_size() == 0 ? bytes / a.element_size() : -1;
  };
  return whole.begin <= part.begin && part.end <= whole.end && are_dense_alike(all_to, all_from) &&
         to.strides() == from.strides() && offset(to, all_to) >= 0 &&
         offset(to, all_to) == offset(from, all_from);
}

// Whether `extent` lies beside the previous column, and within the row that starts at `row`.
bool Ties::is_next_column(const Extent& extent, const Extent& previous, const char* row) const {
  const Rows rows(tensor_of(extent)), before(tensor_of(previous));
  const char* begin = extent.range.begin;
  return rows.pitch == before.pitch && begin - previous.range.begin >= before.width &&
         begin - row + rows.width <= rows.pitch;
}

bool Ties::resolve(std::vector<Verdict>& verdicts, c10::function_ref<bool(size_t)> is_copied) {
  std::sort(extents_.begin(), extents_.end(), [](const Extent& a, const Extent& b) {
    if (a.range.begin != b.range.begin) return a.range.begin < b.range.begin;
    return a.range.end != b.range.end ? a.range.end > b.range.end : a.pair < b.pair;
  });
  bool found = false;
  // The written extent and the read extent that reach furthest so far.
  const Extent *write = nullptr, *read = nullptr;
  // The last write that is not a repeat, and where the run of overlapping writes began.
  const Extent* previous = nullptr;
  const char* row = nullptr;
  bool are_columns = false;
  const auto doubt = [&](const Extent& a, const Extent* b) {
    if (!b || b->range.end <= a.range.begin) return;
    verdicts[a.pair] = verdicts[b->pair] = Verdict::kDoubtful;
    found = true;
  };
  for (const Extent& extent : extents_) {
    const size_t pair = extent.pair;
    const auto is_within = [&](const Extent* other) {
      return other->pair != pair && other->is_source == extent.is_source &&
             is_part_of(pair, other->pair);
    };
    if (!extent.is_written) {
      doubt(extent, write);
      if (!read || extent.range.end > read->range.end) read = &extent;
      continue;
    }
    doubt(extent, read);
    if (!write || write->range.end <= extent.range.begin) {
      row = extent.range.begin;
      are_columns = true;
    } else {
      found = true;
      const auto is_done_by = [&](const Extent* other) {
        return is_within(other) && (is_copied(pair) || !is_copied(other->pair));
      };
      if (is_done_by(previous) || is_done_by(write)) {
        if (verdicts[pair] == Verdict::kWrite) verdicts[pair] = Verdict::kRepeat;
        continue;
      }
      const bool is_apart = previous == write || previous->range.end <= extent.range.begin;
      if (is_within(write) && is_apart && targets_(pair).is_non_overlapping_and_dense()) {
        averaged_parts_[write->pair].push_back(extent.range);
        are_columns = false;
      } else if (!(are_columns &= is_next_column(extent, *previous, row))) {
        doubt(extent, write);
      }
    }
    previous = &extent;
    if (!write || extent.range.end > write->range.end) write = &extent;
  }
  return found;
}

}  // namespace fastclone
