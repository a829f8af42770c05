#include "packed.h"

#include <ATen/core/class_type.h>
#include <ATen/core/function.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_make_per_channel_quantized_tensor_ops.h>

#include <algorithm>
#include <string_view>

#include "../cpu/threads.h"

namespace fastclone {
namespace {

constexpr std::string_view kClasses[] = {
    "__torch__.torch.classes.quantized.LinearPackedParamsBase",
    "__torch__.torch.classes.quantized.Conv2dPackedParamsBase",
    "__torch__.torch.classes.quantized.Conv3dPackedParamsBase"};

// Packing even a small layer takes about as long as copying this many bytes.
constexpr size_t kBytesPerTask = size_t{1} << 20;

// Tensor::clone would share the scales.
at::Tensor copy_of(const at::Tensor& tensor) {
  if (!tensor.is_quantized()) return tensor.clone().set_requires_grad(tensor.requires_grad());
  if (tensor.qscheme() == at::kPerTensorAffine) return tensor.clone();
  return at::_ops::_make_per_channel_quantized_tensor::call(
      tensor.int_repr(), tensor.q_per_channel_scales().clone(),
      tensor.q_per_channel_zero_points().clone(), tensor.q_per_channel_axis());
}

c10::IValue with_copied_tensors(const c10::IValue& state) {
  const at::NoGradGuard detached;
  c10::IValue::HashIdentityIValueMap copies;
  state.visit([&](const c10::IValue& part) {
    if (part.isTensor() && part.toTensor().defined()) copies[part] = copy_of(part.toTensor());
    return false;
  });
  return state.deepcopy(copies);
}

c10::IValue state_of(const c10::IValue& source) {
  return source.toObjectRef().type()->getMethod("__getstate__")({source});
}

size_t most_elements(const c10::IValue& source) {
  int64_t most = 0;
  state_of(source).visit([&](const c10::IValue& part) {
    if (part.isTensor() && part.toTensor().defined())
      most = std::max(most, part.toTensor().numel());
    return false;
  });
  return static_cast<size_t>(most);
}

c10::IValue copy_one(const c10::IValue& source, bool with_own_tensors) {
  if (!with_own_tensors) return source.deepcopy();
  const c10::ivalue::Object& object = source.toObjectRef();
  const c10::ClassTypePtr type = object.type();
  const c10::IValue state = with_copied_tensors(state_of(source));
  c10::IValue copy = c10::ivalue::Object::create(c10::StrongTypePtr(type->compilation_unit(), type),
                                                 type->numAttributes());
  type->getMethod("__setstate__")({copy, state});
  return copy;
}

}  // namespace

bool is_packed_weights(const c10::ivalue::Object& object) {
  return std::ranges::count(kClasses, object.name()) > 0;
}

std::vector<c10::IValue> copy_packed(const std::vector<c10::IValue>& sources,
                                     bool with_own_tensors) {
  std::vector<c10::IValue> copies(sources.size());
  const size_t elements = sources.size() > 1 ? most_elements(sources[sources.size() / 2]) : 0;
  run_tasks({sources.size(), sources.size() * kBytesPerTask, elements},
            [&](size_t at) { copies[at] = copy_one(sources[at], with_own_tensors); });
  return copies;
}

}  // namespace fastclone
