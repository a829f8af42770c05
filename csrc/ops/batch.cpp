#include "batch.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>

#include "../memory/pages.h"

namespace fastclone {
namespace {

// Smaller storages are cheaper from the ordinary allocator than from a mapping.
constexpr size_t kSmallestMappedStorage = size_t{16} << 10;

constexpr size_t kFewTensors = 12;

// A device takes several times as long over so many bytes as the host does over a fused call.
constexpr size_t kWorthEarlyLaunch = size_t{128} << 20;

constexpr char kChanged[] = "a tensor changed while it was being copied";

void check_readable(const at::Tensor& source) {
  TORCH_CHECK(is_plain(source), "only ordinary strided tensors can be batched");
  TORCH_CHECK(fits_storage(source), "cannot copy a tensor whose storage was freed");
}

// An allocator, or the caller, may have run any code since the copy was laid out.
void check_unchanged(const at::Tensor& source, const at::Tensor& copy) {
  TORCH_CHECK(is_readable(source) && source.sizes() == copy.sizes(), kChanged);
}

void launch(const std::vector<Transfer>& copies) {
  for (const Transfer& copy : copies) TORCH_CHECK(fits_storage(copy.from), kChanged);
  const at::AutoDispatchBelowADInplaceOrView untracked;
  run_fused(copies);
}

// In the view's own type where that fits, so that it fuses with its neighbours.
at::Tensor flat_storage(const at::Tensor& view) {
  const size_t nbytes = view.storage().nbytes();
  const bool typed = nbytes % view.itemsize() == 0 && view.scalar_type() != at::kBool;
  const at::ScalarType dtype = typed ? view.scalar_type() : at::kByte;
  return Layout::flat(nbytes / c10::elementSize(dtype), dtype).over(view.storage());
}

}  // namespace

Batch::Batch(CpuAllocator allocator) : allocator_(std::move(allocator)) {
  transfers_.reserve(kFewTensors);
}

at::Tensor Batch::add(const at::Tensor& source, std::optional<at::ScalarType> dtype,
                      std::optional<at::Device> device) {
  if (!is_plain_meta(source) || (device && !device->is_meta())) check_readable(source);
  Layout layout = Layout::compact(source, dtype.value_or(source.scalar_type()));
  const at::Device destination = device.value_or(source.device());
  const size_t nbytes = layout.nbytes();
  if (destination.is_cpu() && nbytes >= kSmallestMappedStorage && !allocator_) {
    return defer(std::move(layout), cpu_storage({nullptr, at::kCPU}, 0), source);
  }
  at::Tensor copy = layout.over(allocate_alone(nbytes, destination));
  if (allocator_ && destination.is_cpu()) check_unchanged(source, copy);
  const bool is_on_accelerator = !destination.is_cpu() && !destination.is_meta();
  if (is_on_accelerator && launches_early_ && nbytes > 0 && copy.device() == source.device()) {
    add_within_device(copy, source);
  } else {
    transfers_.add(copy, source);
  }
  return copy;
}

void Batch::add_within_device(const at::Tensor& copy, const at::Tensor& source) {
  Transfer transfer{alias_of(copy), alias_of(source), Change::copy()};
  if (copy.nbytes() >= kWorthOwnLaunch) return launch({std::move(transfer)});
  unlaunched_.push_back(std::move(transfer));
  unlaunched_bytes_ += copy.nbytes();
  if (unlaunched_bytes_ < kWorthEarlyLaunch) return;
  unlaunched_bytes_ = 0;
  launch(std::exchange(unlaunched_, {}));
}

at::Tensor Batch::add_with_storage(const at::Tensor& source) {
  check_readable(source);
  const c10::Storage& storage = source.storage();
  StorageCopy& known = storages_[storage.unsafeGetStorageImpl()];
  if (!known.copy) {
    const bool is_whole = fills_storage(source);
    at::Tensor whole = is_whole ? add(source) : add(flat_storage(source));
    known = {storage, whole.storage()};
    if (is_whole) return whole;
  }
  const bool has_memory = known.copy.nbytes() >= storage.nbytes();
  Layout layout = Layout::of(source);
  return has_memory ? layout.over(known.copy) : defer(std::move(layout), known.copy, {});
}

at::Tensor Batch::defer(Layout layout, c10::Storage storage, at::Tensor from) {
  at::Tensor copy = empty_over(std::move(storage), layout.dtype);
  if (deferred_.empty()) deferred_.reserve(kFewTensors / 2);
  deferred_.push_back({copy, std::move(layout), std::move(from)});
  return copy;
}

void Batch::allocate() {
  transfers_.add_by_operators(std::move(unlaunched_));
  TORCH_CHECK(transfers_.follow_sources(), kChanged);
  std::vector<c10::DataPtr> memory = allocate_deferred();
  auto next = memory.begin();
  for (const auto& [to, layout, from] : deferred_) {
    if (from.defined()) {
      to.storage().set_data_ptr_noswap(std::move(*next++));
      to.storage().set_nbytes(layout.nbytes());
    }
    TORCH_CHECK(layout.nbytes() <= to.storage().nbytes(), kChanged);
    layout.apply_to(to);
    if (from.defined()) {
      check_unchanged(from, to);
      transfers_.add(to, from);
    }
  }
  deferred_.clear();
}

std::vector<c10::DataPtr> Batch::allocate_deferred() {
  Blocks blocks(kSplitAlignment);
  for (const Deferred& copy : deferred_) {
    if (copy.from.defined()) blocks.append(copy.layout.nbytes());
  }
  Allocation memory = allocate_blocks(blocks);
  transfers_.use_fresh_mapping(memory.fresh, memory.fresh_size);
  return std::move(memory.blocks);
}

c10::Storage Batch::allocate_alone(size_t nbytes, at::Device device) const {
  if (!device.is_cpu()) return new_flat(static_cast<int64_t>(nbytes), at::kByte, device).storage();
  if (!allocator_) return cpu_storage(allocate_ordinary(nbytes), nbytes);
  c10::Storage storage = allocator_(nbytes);
  TORCH_CHECK(storage.device().is_cpu() && storage.nbytes() >= nbytes,
              "the allocator did not return ", nbytes, " bytes of CPU memory");
  return storage;
}

std::vector<at::Tensor> clone_tensors(at::TensorList sources) {
  // The one distinct view of each storage, or null if it has several.
  ska::flat_hash_map<const c10::StorageImpl*, const c10::TensorImpl*> only_view;
  for (const at::Tensor& source : sources) {
    if (!is_plain(source)) continue;
    const c10::TensorImpl* view = source.unsafeGetTensorImpl();
    auto& known = only_view.emplace(source.storage().unsafeGetStorageImpl(), view).first->second;
    if (known != view) known = nullptr;
  }

  const at::NoGradGuard detached;
  Batch batch;
  ska::flat_hash_map<const c10::TensorImpl*, at::Tensor> batched;
  std::vector<at::Tensor> copies;
  for (const at::Tensor& source : sources) {
    if (!is_plain(source)) {
      copies.push_back(source.defined() ? source.clone() : source);
      continue;
    }
    at::Tensor& copy = batched[source.unsafeGetTensorImpl()];
    if (!copy.defined()) {
      const bool is_alone = only_view[source.storage().unsafeGetStorageImpl()];
      copy = is_alone ? batch.add(source) : batch.add_with_storage(source);
    }
    copies.push_back(copy);
  }
  batch.allocate();
  batch.fill();
  return copies;
}

}  // namespace fastclone
