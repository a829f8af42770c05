#include "mean.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>

#include "../cpu/prefetch.h"
#include "../cpu/threads.h"
#include "../memory/pages.h"
#include "../memory/plan.h"

namespace fastclone {
namespace {

bool can_average(const at::Tensor& target, const at::Tensor& source, const at::Tensor& first) {
  if (!is_readable(source) || source.sizes() != target.sizes()) return false;
  if (!first.is_floating_point() && !first.is_complex())
    return !source.is_complex() && !source.is_floating_point();
  return is_common_float(target.scalar_type()) && is_common_float(first.scalar_type()) &&
         source.dtype() == first.dtype() && source.device() == target.device() &&
         are_dense_alike(target, source);
}

// The memory that the targets fill.
class Footprint {
 public:
  void add(size_t index, const at::Tensor& target) {
    if (target.numel() == 0) return;
    parts_.push_back({{first_byte(target), first_byte(target) + target.nbytes()}, index});
  }

  // Call it once all are added. Gives each two neighbours that overlap, the earlier one first.
  std::vector<std::pair<size_t, size_t>> sort() {
    std::sort(parts_.begin(), parts_.end(), [](const Part& a, const Part& b) {
      return std::pair(a.range.begin, a.index) < std::pair(b.range.begin, b.index);
    });
    std::vector<std::pair<size_t, size_t>> overlaps;
    for (size_t n = 1; n < parts_.size(); ++n) {
      const Part &before = parts_[n - 1], &part = parts_[n];
      if (part.range.begin < before.range.end) overlaps.emplace_back(before.index, part.index);
    }
    return overlaps;
  }

  bool overlaps(const at::Tensor& source) const {
    if (parts_.empty() || source.numel() == 0) return false;
    const char *begin = first_byte(source), *end = begin + spanned_bytes(source);
    const auto after = std::partition_point(
        parts_.begin(), parts_.end(), [&](const Part& part) { return part.range.begin < end; });
    return after != parts_.begin() && begin < std::prev(after)->range.end;
  }

 private:
  struct Part {
    Range range;
    size_t index;
  };
  std::vector<Part> parts_;
};

at::ScalarType sum_type(const std::vector<at::Tensor>& row) {
  return row[1].scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

bool is_narrow(const std::vector<at::Tensor>& row) { return row[1].scalar_type() != sum_type(row); }

}  // namespace

Mean::Mean(size_t count, TensorAt targets, const std::vector<TensorAt>& sources, MeanSteps recipe,
           size_t leader, bool are_new, bool has_kernel)
    : recipe_(std::move(recipe)) {
  const size_t steps = recipe_.steps.size();
  const bool has_negative = recipe_.positives < steps;
  const auto is_for_kernel = [&](const at::Tensor& target) {
    return has_kernel && target.is_cuda();
  };
  Footprint footprint;
  for (size_t i = 0; i < count; ++i) {
    prefetch_after(i, count, targets);
    const at::Tensor& target = targets(i);
    if (!is_readable(target) || !target.is_non_overlapping_and_dense() || !is_writable(target))
      return;
    if (has_negative && !is_for_kernel(target) && (!target.is_cpu() || is_fused_forced())) return;
    if (are_new) continue;
    materialise(target);
    footprint.add(i, target);
  }
  // Only the names of a tie may overlap, and they must be tied in every source too.
  std::vector<bool> is_repeat(count);
  for (const std::pair<size_t, size_t>& names : footprint.sort()) {
    const auto is_tied = [&](TensorAt tensors) {
      const at::Tensor &a = tensors(names.first), &b = tensors(names.second);
      return is_readable(a) && is_readable(b) && is_same_view(a, b);
    };
    if (!is_tied(targets) || !std::all_of(sources.begin(), sources.end(), is_tied)) return;
    is_repeat[names.second] = true;
  }

  items_.reserve(count);
  addresses_.reserve(count * steps);
  held_.reserve(count * (steps + 1));
  c10::SmallVector<const at::Tensor*, 8> weighted;
  for (size_t i = 0; i < count; ++i) {
    const at::Tensor &target = targets(i), &first = sources[leader](i);
    // Such as a frozen base, which is left alone.
    bool is_shared_by_all = true;
    weighted.clear();
    for (size_t n = 0; n < sources.size(); ++n) {
      prefetch_after(i, count, sources[n]);
      const at::Tensor& source = sources[n](i);
      if (!can_average(target, source, first)) return;
      const bool is_target = footprint.overlaps(source);
      if (is_target && !is_same_view(source, target)) return;
      is_shared_by_all &= is_target;
      if (n < steps) weighted.push_back(&source);
    }
    if (is_shared_by_all || target.numel() == 0) continue;
    written_.push_back(target.unsafeGetTensorImpl());
    if (is_repeat[i]) continue;
    if (first.is_floating_point()) {
      is_for_kernel(target) ? tables_.add_mean(target, weighted) : add(target, weighted);
      continue;
    }
    if (target.numel() > 1) unaveraged_.push_back(i);
    if (!is_same_view(target, first)) integers_.add(target, first);
  }
  is_simple_ = true;
}

void Mean::add(const at::Tensor& target, c10::ArrayRef<const at::Tensor*> sources) {
  if (!target.is_cpu() || is_fused_forced()) {
    Row& row = on_devices_.emplace_back(Row{alias_of(target)});
    for (const at::Tensor* source : sources) row.push_back(alias_of(*source));
    return;
  }
  const size_t count = target.numel();
  items_.push_back({static_cast<char*>(target.mutable_data_ptr()), count, target.scalar_type(),
                    sources[0]->scalar_type(), nbytes_});
  nbytes_ += round_up(target.nbytes(), kSplitAlignment);
  most_elements_ = std::max(most_elements_, count);
  held_.push_back(target.storage());
  for (const at::Tensor* source : sources) {
    addresses_.push_back(first_byte(*source));
    held_.push_back(source->storage());
  }
}

void Mean::bump_versions() const {
  for (c10::TensorImpl* target : written_) {
    if (!target->is_inference()) target->bump_version();
  }
}

std::vector<Mean::Group> Mean::groups_with_scratch() const {
  const auto kind_of = [](const Row& row) { return std::pair(row[0].device(), sum_type(row)); };
  std::vector<Group> groups;
  for (const Row& row : on_devices_) {
    const auto found = std::find_if(groups.begin(), groups.end(), [&](const Group& group) {
      return kind_of(*group.rows[0]) == kind_of(row);
    });
    Group& group = found == groups.end() ? groups.emplace_back() : *found;
    group.rows.push_back(&row);
    group.sizes.push_back(row[0].numel());
  }
  for (auto& [rows, sizes, sums, widened] : groups) {
    const auto [device, wide] = kind_of(*rows[0]);
    sums = new_flat(scratch_capacity(sizes), wide, device);
    if (std::any_of(rows.begin(), rows.end(), [](const Row* row) { return is_narrow(*row); })) {
      widened = new_flat(sums.numel(), wide, device);
    }
  }
  return groups;
}

void Mean::run() const {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  // All scratch comes first, so that running out of memory changes nothing.
  const std::vector<Group> groups = groups_with_scratch();
  const Schedule integer_steps = integers_.schedule();
  for (const Group& group : groups) run_on_device(group);
  integers_.run(integer_steps);

  // A huge page to a task, since a new target is yet to be faulted in.
  const size_t stride = nbytes_ < kBeyondCache ? kPiece : 8 * kPiece;
  const Target target = nbytes_ < kBeyondCache ? Target::kInCache : Target::kUsed;
  run_tasks({round_up(nbytes_, stride) / stride, nbytes_ * recipe_.steps.size(), most_elements_},
            [&](size_t task) { run_piece(task * stride, (task + 1) * stride, target); });
}

void Mean::run_piece(size_t from, size_t to, Target target) const {
  const size_t sources = recipe_.steps.size();
  std::vector<const char*> starts(sources);
  auto item = std::partition_point(items_.begin(), items_.end(), [&](const Item& it) {
    return it.position + it.count * c10::elementSize(it.to_type) <= from;
  });
  for (; item != items_.end() && item->position < to; ++item) {
    const size_t index = item - items_.begin(), itemsize = c10::elementSize(item->to_type);
    const size_t first = (std::max(from, item->position) - item->position) / itemsize;
    const size_t end = std::min(item->count, (to - item->position) / itemsize);
    for (size_t n = 0; n < sources; ++n) {
      if (index + kLookAhead < items_.size())
        prefetch(addresses_[(index + kLookAhead) * sources + n], 3 * kCacheLine);
      starts[n] = addresses_[index * sources + n] + first * c10::elementSize(item->from_type);
    }
    mean_span({item->to + first * itemsize,
               {starts.data(), sources},
               recipe_,
               end - first,
               item->to_type,
               item->from_type},
              target);
  }
}

// A running mean in a scratch buffer, which keeps equal values as they are.
void Mean::run_on_device(const Group& group) const {
  const auto& [rows, sizes, sums, widened] = group;
  for (const auto& load : split_into_loads(sizes, sums.numel())) {
    for (size_t n = 0; n < recipe_.steps.size(); ++n) {
      const Change change{recipe_.steps[n]};
      std::vector<Transfer> casts, step;
      for (const auto& [row, first, count, place] : load) {
        at::Tensor source = flat_piece((*rows[row])[n + 1], first, count);
        if (is_narrow(*rows[row]) && !change.is_copy()) {
          casts.push_back({flat_piece(widened, place, count), source, Change::copy()});
          source = casts.back().to;
        }
        step.push_back({flat_piece(sums, place, count), std::move(source), change});
      }
      run_fused(casts);
      run_fused(step);
    }
    std::vector<Transfer> results;
    for (const auto& [row, first, count, place] : load) {
      results.push_back({flat_piece(rows[row]->front(), first, count),
                         flat_piece(sums, place, count), Change::copy()});
    }
    run_fused(results);
  }
}

}  // namespace fastclone
