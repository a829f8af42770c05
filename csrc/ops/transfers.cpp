#include "transfers.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>

#include "../cpu/prefetch.h"
#include "../cpu/threads.h"
#include "../memory/pages.h"
#include "../memory/plan.h"
#include "../memory/system.h"

namespace fastclone {

bool Transfers::is_direct(const at::Tensor& to, const at::Tensor& from) {
  return to.is_cpu() && from.is_cpu() && are_dense_alike(to, from) && !is_fused_forced();
}

bool Transfers::can_do(const at::Tensor& to, const at::Tensor& from, Change change) {
  if (change.is_copy()) return true;
  const bool is_on_host = to.is_cpu() && from.is_cpu() && !is_fused_forced();
  if (change.is_swap()) {
    return to.dtype() == from.dtype() && to.device() == from.device() &&
           (is_on_host ? are_dense_alike(to, from) : to.is_non_overlapping_and_dense());
  }
  if (!is_common_float(to.scalar_type())) return false;
  return is_on_host || can_blend_fused(to, from);
}

void Transfers::use_fresh_mapping(char* start, size_t nbytes) {
  mapping_ = start;
  mapping_size_ = nbytes;
}

void Transfers::add(const at::Tensor& to, const at::Tensor& from, Change change) {
  if (to.numel() == 0 || to.is_meta()) return;
  if (is_direct(to, from)) return add_direct(to, from, change);
  // Aliases, so that assigning to a tensor's .data meanwhile changes nothing here.
  by_operators_.push_back({alias_of(to), alias_of(from), change});
}

void Transfers::add_direct(const at::Tensor& to, const at::Tensor& from, Change change) {
  const Span span{static_cast<char*>(to.mutable_data_ptr()),
                  first_byte(from),
                  static_cast<size_t>(to.numel()),
                  to.scalar_type(),
                  from.scalar_type(),
                  change.counter + static_cast<uint32_t>(to.storage_offset())};
  most_elements_ = std::max(most_elements_, span.count);
  const size_t offset = reinterpret_cast<size_t>(span.to) - reinterpret_cast<size_t>(mapping_);
  const size_t source_offset = from.storage_offset() * from.itemsize();
  if (offset < mapping_size_) {
    mapped_.push_back({span, offset, change, to.storage(), from.storage(), source_offset});
  } else {
    scattered_.push_back(
        {span, scattered_size_, change, to.storage(), from.storage(), source_offset});
    scattered_size_ += round_up(span.nbytes(), kSplitAlignment);
  }
}

void Transfers::advance_counters(uint32_t distance) {
  for (Write& write : scattered_) write.span.counter += distance;
  for (Transfer& transfer : by_operators_) transfer.change.counter += distance;
}

bool Transfers::follow_sources() {
  const auto follow = [](Write& write) {
    const size_t nbytes = write.span.count * c10::elementSize(write.span.from_type);
    const char* data = static_cast<const char*>(write.source.data());
    if (!data || write.source_offset + nbytes > write.source.nbytes()) return false;
    write.span.from = data + write.source_offset;
    return true;
  };
  const auto fits = [](const Transfer& pair) { return fits_storage(pair.from); };
  return std::all_of(mapped_.begin(), mapped_.end(), follow) &&
         std::all_of(scattered_.begin(), scattered_.end(), follow) &&
         std::all_of(by_operators_.begin(), by_operators_.end(), fits);
}

bool Transfers::is_slow() const {
  return mapping_size_ + scattered_size_ >= kSlow || !by_operators_.empty();
}

void Transfers::run_range(const std::vector<Write>& writes, size_t from, size_t to, Target target) {
  auto write = std::partition_point(writes.begin(), writes.end(), [&](const Write& w) {
    return w.position + w.span.nbytes() <= from;
  });
  for (; write != writes.end() && write->position < to; ++write) {
    if (writes.end() - write > ptrdiff_t{kLookAhead}) {
      // The processor's own prefetcher takes over after a few lines.
      prefetch(write[kLookAhead].span.from, 3 * kCacheLine);
      prefetch(write[kLookAhead].span.to, 3 * kCacheLine);
    }
    const size_t itemsize = c10::elementSize(write->span.to_type);
    const size_t first = (std::max(from, write->position) - write->position) / itemsize;
    const size_t end = std::min(write->span.count, (to - write->position) / itemsize);
    const Span piece = write->span.slice(first, end - first);
    if (write->change.is_copy()) {
      copy_span(piece, target);
    } else if (write->change.is_swap()) {
      swap_span(piece, target);
    } else {
      blend_span(piece, write->change.weight, target);
    }
  }
}

Schedule Transfers::schedule(bool non_blocking) const {
  Schedule steps;
  if (!by_operators_.empty()) schedule_fused(steps, by_operators_, non_blocking);
  return steps;
}

void Transfers::run(const Schedule& by_operators) const {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  // First, so that a device works while the host does.
  FreshPages fresh(mapping_, mapping_size_);
  by_operators.run(fresh);
  const size_t nbytes = mapping_size_ + scattered_size_;
  const auto unless_small = [&](Target target) {
    return nbytes < kBeyondCache ? Target::kInCache : target;
  };
  const size_t stride = os::stride_of(mapping_size_);
  const size_t strides = round_up(mapping_size_, stride) / stride;
  const size_t tasks = strides + round_up(scattered_size_, kPiece) / kPiece;
  run_tasks({tasks, nbytes, most_elements_}, [&](size_t turn) {
    // From the end: small pages take longest, and a thread that began on them last would lag.
    const size_t task = tasks - 1 - turn;
    if (task >= strides) {
      const size_t from = (task - strides) * kPiece;
      return run_range(scattered_, from, from + kPiece, unless_small(Target::kUsed));
    }
    const size_t start = task * stride, end = std::min(mapping_size_, start + stride);
    if (start >= fresh.populated()) os::populate(mapping_ + start, end - start);
    for (size_t from = start; from < end; from += kPiece) {
      run_range(mapped_, from, std::min(end, from + kPiece), unless_small(Target::kFresh));
    }
  });
}

}  // namespace fastclone
