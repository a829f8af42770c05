// Any operator, computed by its CPU kernel on the bytes behind its arguments.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>
#include <set>

#include "simulator.h"

namespace simulator {
namespace {

// In place, but with no need for the old values.
const std::set<std::string> kOverwriting = {"_foreach_copy_", "_foreach_zero_", "fill_",
                                            "zero_",          "bernoulli_",     "normal_",
                                            "random_",        "uniform_"};

using TensorMap = std::function<at::Tensor(const at::Tensor&)>;

c10::IValue map_tensors(const c10::IValue& value, const TensorMap& map) {
  if (value.isTensor() && value.toTensor().defined()) return map(value.toTensor());
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), map));
  return list;
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

void set_layout(const at::Tensor& tensor, const at::Tensor& like) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
}

// Makes `storage` hold the bytes of a CPU storage.
void fill_from(const c10::Storage& storage, const c10::Storage& host) {
  grow(storage, host.nbytes());
  const c10::Storage bytes = behind(storage);
  if (bytes.data() != host.data()) std::memcpy(bytes.mutable_data(), host.data(), host.nbytes());
}

class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments)
      : op_(op),
        name_(op.schema().name().substr(std::strlen("aten::"))),
        arguments_(arguments.vec()),
        device_(find_device()) {}

  void run(std::vector<c10::IValue>* stack) {
    const c10::DeviceGuard guard(device_);
    check_devices();
    if (needs_values()) wait_for(device_);
    for (const c10::IValue& value : arguments_) {
      stack->push_back(value.isDevice()
                           ? c10::Device(at::kCPU)
                           : map_tensors(value, [&](const at::Tensor& t) { return to_host(t); }));
    }
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    for (size_t i = 0; i < arguments_.size(); ++i) finish(formal(i), arguments_[i]);
    for (auto result = stack->end() - op_.schema().returns().size(); result != stack->end();
         ++result) {
      *result = map_tensors(*result, [&](const at::Tensor& t) { return to_device(t); });
    }
    count_launch(name_, bytes_moved_);
  }

 private:
  const c10::Argument& formal(size_t i) const { return op_.schema().arguments()[i]; }

  c10::Device find_device() const {
    for (const c10::IValue& value : arguments_) {
      if (value.isDevice()) return c10::DeviceGuard(value.toDevice()).current_device();
      for (const at::Tensor& tensor : tensors_in(value)) {
        if (!tensor.is_cpu()) return tensor.device();
      }
    }
    C10_THROW_ERROR(Error, name_ + " names no device");
  }

  // The host may supply a lone number, indices, and the numbers of a foreach operator.
  void check_devices() const {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      for (const at::Tensor& tensor : tensors_in(arguments_[i])) {
        const bool is_number = arguments_[i].isTensor() && tensor.dim() == 0;
        const bool may_be_on_host = (is_number && !is_written(formal(i))) ||
                                    arguments_[i].isOptionalTensorList() ||
                                    formal(i).name() == "scalars";
        TORCH_CHECK(tensor.device() == device_ || (tensor.is_cpu() && may_be_on_host),
                    "Expected all tensors to be on the same device, but ", name_, " got ", device_,
                    " and ", tensor.device());
      }
    }
  }

  // Whether the host must see values of the device's before it can return.
  bool needs_values() const {
    for (const c10::IValue& value : arguments_) {
      if (!value.isOptionalTensorList()) continue;
      return std::ranges::any_of(tensors_in(value), [](const at::Tensor& index) {
        return index.is_cpu() || index.scalar_type() == at::kBool;
      });
    }
    return op_.hasTag(at::Tag::data_dependent_output) || op_.hasTag(at::Tag::dynamic_output_shape);
  }

  // Tensors and storages keep their identity, by which kernels look for overlap.
  at::Tensor to_host(const at::Tensor& tensor) {
    if (tensor.is_cpu()) return tensor;
    at::Tensor& view = views_[tensor.unsafeGetTensorImpl()];
    if (view.defined()) return view;
    c10::Storage& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) storage = caught_up(tensor.storage());
    view = view_of(storage, tensor);
    originals_[view.unsafeGetTensorImpl()] = tensor;
    return view;
  }

  at::Tensor to_device(const at::Tensor& result) {
    const auto original = originals_.find(result.unsafeGetTensorImpl());
    if (original != originals_.end()) return original->second;
    check_type(device_, result.scalar_type());
    c10::Storage storage(c10::Storage::use_byte_size_t(), 0, device_allocator(device_.type()),
                         /*resizable=*/true);
    fill_from(storage, result.storage());
    bytes_moved_ += traffic(result);
    return view_of(std::move(storage), result);
  }

  void finish(const c10::Argument& argument, const c10::IValue& value) {
    const bool writes = is_written(argument);
    const bool reads = !writes || !(argument.is_out() || kOverwriting.contains(name_));
    for (const at::Tensor& tensor : tensors_in(value)) {
      if (tensor.is_cpu()) continue;
      if (writes) {
        // The kernel may have resized it.
        const at::Tensor view = to_host(tensor);
        fill_from(tensor.storage(), view.storage());
        if (view.sizes() != tensor.sizes()) set_layout(tensor, view);
      }
      bytes_moved_ += (reads + writes) * traffic(tensor);
    }
  }

  const c10::OperatorHandle& op_;
  const std::string name_;
  const std::vector<c10::IValue> arguments_;
  const c10::Device device_;
  std::unordered_map<c10::TensorImpl*, at::Tensor> views_, originals_;
  std::unordered_map<c10::StorageImpl*, c10::Storage> storages_;
  int64_t bytes_moved_ = 0;
};

}  // namespace

at::Tensor view_of(c10::Storage storage, const at::Tensor& like) {
  TORCH_CHECK(at::detail::computeStorageNbytes(like.sizes(), like.strides(), like.itemsize(),
                                               like.storage_offset()) <= storage.nbytes(),
              "illegal memory access on a simulated device: a tensor exceeds its storage");
  const c10::DispatchKeySet keys(c10::computeDispatchKey({}, at::kStrided, storage.device()));
  at::Tensor view =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  set_layout(view, like);
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

void grow(const c10::Storage& storage, size_t nbytes) {
  if (nbytes <= storage.nbytes()) return;
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  const c10::Storage old = caught_up(storage);
  storage.set_data_ptr_noswap(storage.allocator()->allocate(nbytes));
  storage.set_nbytes(nbytes);
  if (old.data()) std::memcpy(behind(storage).mutable_data(), old.data(), old.nbytes());
}

void check_type(c10::Device device, at::ScalarType dtype) {
  TORCH_CHECK_TYPE(!device.is_mps() || (dtype != at::kDouble && dtype != at::kComplexDouble),
                   "the MPS framework doesn't support float64");
}

int64_t traffic(const at::Tensor& tensor) {
  return std::min(tensor.nbytes(), at::detail::computeStorageNbytes(
                                       tensor.sizes(), tensor.strides(), tensor.itemsize()));
}

void count_launch(const std::string& name, int64_t bytes_moved) {
  if (bytes_moved == 0) return;
  count("launch " + name);
  count("bytes_moved", bytes_moved);
}

void run_on_host(const c10::OperatorHandle& op, std::vector<c10::IValue>* stack) {
  const Unobserved no_torch_function;
  const size_t arguments = op.schema().arguments().size();
  HostCall call(op, torch::jit::last(*stack, arguments));
  torch::jit::drop(*stack, arguments);
  call.run(stack);
}

}  // namespace simulator
