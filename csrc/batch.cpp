#include "batch.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_ops.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>

#include "pages.h"
#include "system.h"

namespace fastclone {
namespace {

// Smaller storages, and batches, are cheaper from the ordinary allocator than from a mapping.
constexpr size_t kSmallestMappedStorage = size_t{16} << 10;
constexpr size_t kSmallestMapping = size_t{4} << 20;

// One storage to be made, and the elements that fill it.
struct Allocation {
  at::Tensor from;
  Layout layout;
  at::Device device;
  size_t nbytes;
  c10::Storage storage = {};
  at::Tensor to = {};

  bool suits_mapping() const { return device.is_cpu() && nbytes >= kSmallestMappedStorage; }
};

Allocation plan_elements(const at::Tensor& source, at::ScalarType dtype, at::Device device) {
  Layout layout = Layout::compact(source, dtype);
  const size_t nbytes = layout.nbytes();
  return {source, std::move(layout), device, nbytes};
}

bool fills_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.storage_offset() == 0 &&
         tensor.nbytes() == tensor.storage().nbytes();
}

// In the view's own type where that fits, so that it fuses with its neighbours.
at::Tensor flat_storage(const at::Tensor& view) {
  const size_t nbytes = view.storage().nbytes();
  const bool typed = nbytes % view.itemsize() == 0 && view.scalar_type() != at::kBool;
  const at::ScalarType dtype = typed ? view.scalar_type() : at::kByte;
  return Layout::flat(nbytes / c10::elementSize(dtype), dtype).over(view.storage());
}

void allocate_in_mapping(std::vector<Allocation>& allocations, Transfers& transfers) {
  Blocks blocks(kSplitAlignment);
  for (const Allocation& allocation : allocations) {
    if (allocation.suits_mapping()) blocks.append(allocation.nbytes);
  }
  const size_t nbytes = blocks.mapping_size();
  char* mapping =
      nbytes >= kSmallestMapping && can_spare_mapping() ? os::map_fresh(nbytes) : nullptr;
  if (!mapping) return;
  std::vector<c10::Storage> storages = carve(mapping, blocks);
  transfers.use_fresh_mapping(mapping, nbytes);
  auto storage = storages.begin();
  for (Allocation& allocation : allocations) {
    if (allocation.suits_mapping()) allocation.storage = std::move(*storage++);
  }
}

c10::Storage allocate_alone(size_t nbytes, at::Device device, const CpuAllocator& allocator) {
  const c10::SymInt size(static_cast<int64_t>(nbytes));
  if (!device.is_cpu()) {
    return at::_ops::empty_memory_format::call({size}, at::kByte, {}, device, {}, {}).storage();
  }
  if (!allocator) {
    return c10::Storage(c10::Storage::use_byte_size_t(), size, c10::GetCPUAllocator(),
                        /*resizable=*/true);
  }
  c10::Storage storage = allocator(nbytes);
  TORCH_CHECK(storage.device().is_cpu() && storage.nbytes() >= nbytes,
              "the allocator did not return ", nbytes, " bytes of CPU memory");
  return storage;
}

}  // namespace

Batch::Batch(const std::vector<Request>& requests, const CpuAllocator& allocator) {
  std::vector<Allocation> allocations;
  std::vector<size_t> allocation_of;
  ska::flat_hash_map<const c10::StorageImpl*, size_t> by_storage;
  allocations.reserve(requests.size());
  allocation_of.reserve(requests.size());
  for (const auto& [source, whole_storage, dtype, device] : requests) {
    TORCH_CHECK(is_plain(source), "only ordinary strided tensors can be batched");
    TORCH_CHECK(fits_storage(source), "cannot copy a tensor whose storage was freed");
    allocation_of.push_back(allocations.size());
    if (!whole_storage) {
      allocations.push_back(plan_elements(source, dtype.value_or(source.scalar_type()),
                                          device.value_or(source.device())));
      continue;
    }
    TORCH_CHECK(!dtype && !device, "a whole storage keeps its type and device");
    const auto [known, is_new] =
        by_storage.emplace(source.storage().unsafeGetStorageImpl(), allocations.size());
    allocation_of.back() = known->second;
    if (is_new) {
      const at::Tensor all = fills_storage(source) ? source : flat_storage(source);
      allocations.push_back(plan_elements(all, all.scalar_type(), all.device()));
    }
  }

  transfers_.reserve(allocations.size());
  if (!allocator) allocate_in_mapping(allocations, transfers_);
  for (Allocation& a : allocations) {
    if (!a.storage) a.storage = allocate_alone(a.nbytes, a.device, allocator);
    a.to = a.layout.over(std::move(a.storage));
    // The allocator may have run any code since the plan was made.
    TORCH_CHECK(!allocator || (is_readable(a.from) && a.from.sizes() == a.to.sizes()),
                "a tensor changed while it was being copied");
    transfers_.add_copy(a.to, a.from);
  }

  copies_.reserve(requests.size());
  for (const Request& request : requests) {
    const Allocation& a = allocations[allocation_of[copies_.size()]];
    const bool is_target =
        a.from.is_same(request.source) && (!request.whole_storage || a.to.use_count() == 1);
    copies_.push_back(is_target ? a.to : Layout::of(request.source).over(a.to.storage()));
  }
}

std::vector<at::Tensor> Batch::fill() {
  transfers_.run(Stores::kCached);
  transfers_ = {};
  return std::move(copies_);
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
  std::vector<Request> requests;
  ska::flat_hash_map<const c10::TensorImpl*, size_t> request_of;
  for (const at::Tensor& source : sources) {
    if (is_plain(source) &&
        request_of.emplace(source.unsafeGetTensorImpl(), requests.size()).second) {
      requests.push_back({source, !only_view[source.storage().unsafeGetStorageImpl()]});
    }
  }
  const std::vector<at::Tensor> batched = Batch(requests).fill();

  const at::NoGradGuard detached;
  std::vector<at::Tensor> copies;
  for (const at::Tensor& source : sources) {
    if (is_plain(source)) {
      copies.push_back(batched[request_of[source.unsafeGetTensorImpl()]]);
    } else {
      copies.push_back(source.defined() ? source.clone() : source);
    }
  }
  return copies;
}

}  // namespace fastclone
