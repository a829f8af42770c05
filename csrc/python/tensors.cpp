#include "tensors.h"

#include <c10/core/InferenceMode.h>

#include "bridge.h"
#include "rules.h"

namespace fastclone::python {
namespace {

bool is_copied_alone(PyObject* source) {
  const at::Tensor& tensor = unwrap(source);
  return Rules::has_no_own_hooks(existing_dict(source)) &&
         (is_parameter(source) || (tensor.is_leaf() && !tensor.grad().defined()));
}

bool is_batchable(PyObject* source) {
  return is_readable(unwrap(source)) && is_copied_alone(source);
}

at::Tensor with_flag_of(const at::Tensor& source, at::Tensor copy) {
  if (source.requires_grad()) copy.set_requires_grad(true);
  return copy;
}

}  // namespace

at::Tensor TensorCopies::start(PyObject* source) {
  if (!is_batchable(source)) return {};
  const at::Tensor& tensor = unwrap(source);
  if (!batch_) batch_.emplace();
  return with_flag_of(
      tensor, is_parameter(source) ? batch_->add(tensor) : batch_->add_with_storage(tensor));
}

at::Tensor TensorCopies::on_meta(PyObject* source) {
  const at::Tensor& tensor = unwrap(source);
  if (!is_plain_meta(tensor) || !is_copied_alone(source) || are_operators_observed()) return {};
  const Layout layout = Layout::compact(tensor, tensor.scalar_type());
  const at::Tensor bytes = new_flat(static_cast<int64_t>(layout.nbytes()), at::kByte, at::kMeta);
  return with_flag_of(tensor, layout.over(bytes.storage()));
}

at::Tensor TensorCopies::view(PyObject* source, c10::Storage copied) {
  const at::Tensor& tensor = unwrap(source);
  if (!copied || !is_batchable(source) || copied.device() != tensor.device()) return {};
  at::Tensor copy = Layout::of(tensor).over(std::move(copied));
  return fits_storage(copy) ? with_flag_of(tensor, std::move(copy)) : at::Tensor();
}

void TensorCopies::start_ahead(std::vector<Ref> sources) {
  waiting_.reserve(waiting_.size() + sources.size());
  for (Ref& source : sources) {
    at::Tensor copy = is_exact_tensor(source) ? start(source) : at::Tensor();
    if (!copy.defined()) continue;
    const PyObject* key = source;
    c10::Storage storage = is_parameter(source) ? c10::Storage() : unwrap(source).storage();
    waiting_[key] = {std::move(source), std::move(copy), std::move(storage)};
  }
}

at::Tensor TensorCopies::take(PyObject* source) {
  const auto found = waiting_.find(source);
  if (found == waiting_.end()) return {};
  Waiting waiting = std::move(found->second);
  waiting_.erase(found);
  const at::Tensor& tensor = unwrap(source);
  const bool has_same_storage =
      is_parameter(source) ||
      (tensor.has_storage() && waiting.source_storage.is_alias_of(tensor.storage()));
  // A hook can shrink the copy's storage through another view of it.
  const bool is_current = has_same_storage && fits_storage(waiting.copy) &&
                          waiting.copy.is_inference() == c10::InferenceMode::is_enabled();
  return is_current ? std::move(waiting.copy) : at::Tensor();
}

void TensorCopies::finish() {
  if (!batch_) return;
  Batch batch = *std::exchange(batch_, std::nullopt);
  try {
    complete(batch);
  } catch (...) {
    // A hook may catch the error and go on.
    waiting_.clear();
    throw;
  }
}

void TensorCopies::clear() {
  batch_.reset();
  waiting_.clear();
}

}  // namespace fastclone::python
