#include "plan.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_ops.h>
#include <c10/core/CPUAllocator.h>

namespace fastclone {
namespace {

// Any key beyond these gives a tensor behaviour that its bytes do not capture.
c10::DispatchKeySet plain_keys(c10::DispatchKey backend) {
  const c10::BackendComponent component = c10::toBackendComponent(backend);
  return c10::DispatchKeySet(backend) | c10::getAutogradRelatedKeySetFromBackend(component) |
         c10::getAutocastRelatedKeySetFromBackend(component);
}

const c10::DispatchKeySet kPlainCpu = plain_keys(c10::DispatchKey::CPU);
const c10::DispatchKeySet kPlainCuda = plain_keys(c10::DispatchKey::CUDA);
const c10::DispatchKeySet kPlainXpu = plain_keys(c10::DispatchKey::XPU);
const c10::DispatchKeySet kPlainMeta = plain_keys(c10::DispatchKey::Meta);

// Types below a byte, and opaque bits, have gaps in torch's own copy kernels.
bool has_ordinary_elements(at::ScalarType dtype) {
  return dtype <= at::kBFloat16 || c10::isFloat8Type(dtype) ||
         (dtype >= at::kUInt16 && dtype <= at::kUInt64);
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return false;
  const c10::DispatchKeySet keys = tensor.key_set();
  const auto within = [&](c10::DispatchKeySet allowed) { return (keys | allowed) == allowed; };
  return (within(kPlainCpu) || within(kPlainCuda) || within(kPlainXpu)) &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         has_ordinary_elements(tensor.scalar_type());
}

bool is_plain_meta(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_meta() && (tensor.key_set() | kPlainMeta) == kPlainMeta &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         has_ordinary_elements(tensor.scalar_type()) && tensor.is_non_overlapping_and_dense();
}

bool fills_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.storage_offset() == 0 &&
         tensor.nbytes() == tensor.storage().nbytes();
}

bool fits_storage(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  const size_t end = tensor.storage_offset() * tensor.itemsize() + spanned_bytes(tensor);
  return end <= tensor.storage().nbytes() && tensor.storage().data() != nullptr;
}

const char* first_byte(const at::Tensor& tensor) {
  return static_cast<const char*>(tensor.const_data_ptr());
}

size_t spanned_bytes(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.numel() * tensor.itemsize();
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

bool are_dense_alike(const at::Tensor& a, const at::Tensor& b) {
  return (a.is_contiguous() && b.is_contiguous()) ||
         (a.is_non_overlapping_and_dense() && a.strides() == b.strides());
}

c10::Storage cpu_storage(c10::DataPtr memory, size_t nbytes) {
  return c10::Storage(c10::Storage::use_byte_size_t(), nbytes, std::move(memory),
                      c10::GetCPUAllocator(), /*resizable=*/true);
}

at::Tensor empty_over(c10::Storage storage, at::ScalarType dtype) {
  const c10::DispatchKey key = c10::computeDispatchKey(dtype, at::kStrided, storage.device());
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key),
                                                  c10::scalarTypeToTypeMeta(dtype));
}

Layout Layout::compact(const at::Tensor& source, at::ScalarType dtype) {
  Layout layout = of(source);
  if (!source.is_non_overlapping_and_dense()) {
    layout.strides = at::infer_dense_strides(source.sizes(), source.strides());
  }
  layout.offset = 0;
  layout.dtype = dtype;
  return layout;
}

Layout Layout::of(const at::Tensor& source) {
  const at::IntArrayRef sizes = source.sizes(), strides = source.strides();
  return {{sizes.begin(), sizes.end()},
          {strides.begin(), strides.end()},
          source.storage_offset(),
          source.scalar_type()};
}

Layout Layout::flat(size_t count, at::ScalarType dtype) {
  return {{static_cast<int64_t>(count)}, {1}, 0, dtype};
}

size_t Layout::nbytes() const {
  return at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype), offset);
}

at::Tensor Layout::over(c10::Storage storage) const {
  at::Tensor tensor = empty_over(std::move(storage), dtype);
  apply_to(tensor);
  return tensor;
}

void Layout::apply_to(const at::Tensor& tensor) const {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
}

at::Tensor flat_piece(const at::Tensor& tensor, int64_t first, int64_t count) {
  return Layout{{count}, {1}, tensor.storage_offset() + first, tensor.scalar_type()}.over(
      tensor.storage());
}

at::Tensor new_flat(int64_t count, at::ScalarType dtype, at::Device device, bool pinned) {
  return at::_ops::empty_memory_format::call({c10::SymInt(count)}, dtype, {}, device, pinned, {});
}

}  // namespace fastclone
