// Which tensors the core understands, and how their copies are laid out.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace fastclone {

// An ordinary strided tensor with memory behind it: not sparse, quantized, nested, meta, lazily
// conjugated or negated, nor wrapped by a subclass or a transform.
bool is_plain(const at::Tensor& tensor);

// Whether this is a gapless, otherwise ordinary meta tensor, whose copy needs only its layout.
bool is_plain_meta(const at::Tensor& tensor);

// False if the storage was freed or shrunk under the view, as FSDP does.
bool fits_storage(const at::Tensor& tensor);

inline bool is_readable(const at::Tensor& tensor) {
  return is_plain(tensor) && fits_storage(tensor);
}

inline bool is_common_float(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kBFloat16 || type == at::kHalf;
}

// Whether the tensor's elements are all of its storage, each once.
bool fills_storage(const at::Tensor& tensor);

// The first element's address. Reading it leaves a copy-on-write storage lazy.
const char* first_byte(const at::Tensor& tensor);

// The bytes from the first element to the end of the last.
size_t spanned_bytes(const at::Tensor& tensor);

// Whether both hold their elements without gaps and in the same order.
bool are_dense_alike(const at::Tensor& a, const at::Tensor& b);

// An ordinary, resizable storage that owns `memory`.
c10::Storage cpu_storage(c10::DataPtr memory, size_t nbytes);

// A tensor with no elements over `storage`.
at::Tensor empty_over(c10::Storage storage, at::ScalarType dtype);

// Everything about a tensor but its memory.
struct Layout {
  // Gapless, with the dimensions in the source's order: what Tensor.clone gives.
  static Layout compact(const at::Tensor& source, at::ScalarType dtype);
  static Layout of(const at::Tensor& source);
  static Layout flat(size_t count, at::ScalarType dtype);

  size_t nbytes() const;
  at::Tensor over(c10::Storage storage) const;
  void apply_to(const at::Tensor& tensor) const;

  c10::SmallVector<int64_t, 4> sizes;
  c10::SmallVector<int64_t, 4> strides;
  int64_t offset;
  at::ScalarType dtype;
};

// Another tensor over the same elements, which autograd does not know.
inline at::Tensor alias_of(const at::Tensor& tensor) {
  return Layout::of(tensor).over(tensor.storage());
}

// A run of the elements of a gapless tensor, in the order that they have in memory.
at::Tensor flat_piece(const at::Tensor& tensor, int64_t first, int64_t count);

// A new, uninitialised tensor of one dimension.
at::Tensor new_flat(int64_t count, at::ScalarType dtype, at::Device device, bool pinned = false);

}  // namespace fastclone
