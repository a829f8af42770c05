// The operators that need more than the host's kernel, and the registration of all.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/ForeachUtils.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "simulator.h"

namespace simulator {
namespace {

template <typename T>
using Maybe = std::optional<T>;

// Allocation

template <typename Make>
at::Tensor make_on(c10::Device device, Maybe<at::ScalarType> dtype, Maybe<bool> pin, Make make) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  const at::ScalarType type = c10::dtype_or_default(dtype);
  check_type(device, type);
  const c10::DeviceGuard guard(device);
  const c10::DispatchKeySet keys(c10::computeDispatchKey(type, at::kStrided, device));
  return make(device_allocator(device.type()), keys, type);
}

at::Tensor empty(at::IntArrayRef sizes, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                 Maybe<at::Device> device, Maybe<bool> pin, Maybe<at::MemoryFormat> format) {
  return make_on(device.value(), dtype, pin,
                 [&](auto... how) { return at::detail::empty_generic(sizes, how..., format); });
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device> device,
                         Maybe<bool> pin) {
  return make_on(device.value(), dtype, pin, [&](auto... how) {
    return at::detail::empty_strided_generic(sizes, strides, how...);
  });
}

// The CPU's kernels for these two touch no element, unless they have to grow the storage.

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef sizes,
                         Maybe<at::MemoryFormat> format) {
  if (sizes != self.sizes()) {
    grow(self.storage(),
         at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), self.storage_offset()));
  }
  return at::native::resize_(self, sizes, format);
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  if (storage.device() == self.device() && c10::multiply_integers(sizes) != 0) {
    grow(storage, strides.empty()
                      ? at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), offset)
                      : at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset));
  }
  return at::native::set_storage_cpu_(self, std::move(storage), offset, sizes, strides);
}

at::Tensor& set_empty(at::Tensor& self) { return self.set_(self.new_empty({0}).storage()); }

// Copies

at::Tensor host_view(const at::Tensor& tensor) {
  return view_of(tensor.is_cpu() ? tensor.storage() : caught_up(tensor.storage()), tensor);
}

bool is_one_block_of_bytes(const at::Tensor& to, const at::Tensor& from) {
  return to.dtype() == from.dtype() && to.is_conj() == from.is_conj() &&
         to.is_neg() == from.is_neg() &&
         ((to.is_contiguous() && from.is_contiguous()) ||
          (to.is_non_overlapping_and_dense() && to.strides() == from.strides()));
}

void transfer_bytes(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const bool is_upload = from.is_cpu();
  const c10::Device device = is_upload ? to.device() : from.device();
  // MPS needs no pinned memory to return early.
  if (non_blocking && (device.is_mps() || is_pinned((is_upload ? from : to).const_data_ptr()))) {
    if (is_upload) {
      queue_upload(device, view_of(behind(to.storage()), to), host_view(from));
    } else {
      queue_download(device, host_view(to), host_view(from));
    }
  } else {
    // CUDA may return from a pageable upload as soon as it has put the bytes aside.
    const bool is_put_aside = non_blocking && is_upload;
    is_put_aside ? stall() : wait_for(device);
    host_view(to).copy_(host_view(from));
  }
  count_launch("copy_", 2 * traffic(to));
}

// As on CUDA, a cast is the device's job if the call does not block, and otherwise the host's.
void transfer_by_temporaries(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const at::ScalarType dtype = (from.is_cpu() != non_blocking ? to : from).scalar_type();
  const auto or_temporary = [&](const at::Tensor& t) {
    const bool fits = t.is_contiguous() && t.dtype() == dtype && !t.is_conj() && !t.is_neg();
    return fits ? t : t.new_empty(t.sizes(), dtype);
  };
  const at::Tensor sent = or_temporary(from), received = or_temporary(to);
  sent.copy_(from);
  transfer_bytes(received, sent, non_blocking);
  to.copy_(received);
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& source, bool non_blocking) {
  if (to.is_same(source) || to.numel() == 0) return to;
  const Unobserved no_torch_function;
  const at::Tensor from = source.expand(to.sizes());
  if (!to.is_cpu() && !from.is_cpu()) {
    const at::Tensor target = host_view(to);
    target.copy_(to.is_alias_of(from) ? view_of(target.storage(), from) : host_view(from));
    count_launch("copy_", traffic(to) + traffic(from));
  } else if (is_one_block_of_bytes(to, from)) {
    transfer_bytes(to, from, non_blocking);
  } else {
    transfer_by_temporaries(to, from, non_blocking && (to.is_cuda() || from.is_cuda()));
  }
  return to;
}

// Foreach operators

// CUDA's other foreach kernels leave integers to the slow route.
const std::set<std::string> kFusedForIntegers = {"abs",  "add", "clamp_max", "clamp_min", "clone",
                                                 "copy", "max", "mul",       "maximum",   "minimum",
                                                 "neg",  "pow", "sub",       "zero"};

bool takes_fast_route(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::string name = schema.name().substr(std::strlen("aten::_foreach_"));
  if (name.ends_with('_')) name.pop_back();
  std::vector<std::vector<at::Tensor>> lists;
  std::vector<at::Scalar> scalars;
  for (const c10::IValue& value : arguments) {
    if (value.isTensorList()) {
      lists.push_back(value.toTensorVector());
      at::native::check_foreach_api_restrictions(lists.front(), lists.back());
    } else if (value.isList()) {
      for (const c10::IValue& scalar : value.toListRef()) scalars.push_back(scalar.toScalar());
      at::native::check_foreach_api_restrictions(lists.at(0), scalars);
    } else if (value.isScalar() && scalars.empty() && name != "copy") {
      scalars.push_back(value.toScalar());
    } else if (value.isTensor() && !value.toTensor().is_cpu()) {
      if (value.toTensor().dtype() != lists.at(0)[0].dtype()) return false;
    }
  }
  return at::native::check_fast_path_restrictions(
      std::vector<at::TensorList>(lists.begin(), lists.end()), scalars,
      /*does_op_promote_integer_inputs_to_float=*/!kFusedForIntegers.contains(name),
      /*skip_cross_list_dtype_check=*/name == "copy");
}

// For the CPU kernels that touch no element themselves: views, and loops over other operators.
void run_as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void run_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (!takes_fast_route(op.schema(), arguments)) return run_as_it_is(op, stack);
  if (op.schema().is_mutable()) {
    for (const at::Tensor& tensor : arguments[0].toTensorVector()) {
      tensor.unsafeGetTensorImpl()->bump_version();
    }
  }
  run_on_host(op, stack);
}

// Registration

bool touches_no_element(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias && !alias->isWrite()) || schema.name() == "aten::set_" ||
         schema.name() == "aten::is_set_to";
}

// Their shared kernels would look for cuDNN or Metal.
bool is_convolution(const c10::FunctionSchema& schema) {
  return schema.name() == "aten::convolution" || schema.name() == "aten::convolution_backward";
}

void register_operators(c10::DispatchKey key) {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_", set_empty);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("copy_", copy);

  // One by one, because a fallback would lose to torch's decompositions, which a GPU does not run.
  using torch::CppFunction;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const Maybe<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || op->hasKernelForDispatchKey(key)) continue;
    const c10::FunctionSchema& schema = op->schema();
    const std::string full_name = c10::toString(name);
    if (name.name.starts_with("aten::_foreach_")) {
      if (key == c10::DispatchKey::CUDA && !name.overload_name.ends_with("out")) {
        library.impl(full_name.c_str(), CppFunction::makeFromBoxedFunction<run_foreach>());
      }
    } else if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || is_convolution(schema)) {
      library.impl(full_name.c_str(), touches_no_element(schema)
                                          ? CppFunction::makeFromBoxedFunction<run_as_it_is>()
                                          : CppFunction::makeFromBoxedFunction<run_on_host>());
    }
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(simulator, library) {
  library.def("install", [] {
    install_devices();
    register_operators(c10::DispatchKey::CUDA);
    register_operators(c10::DispatchKey::MPS);
  });
}

}  // namespace simulator
