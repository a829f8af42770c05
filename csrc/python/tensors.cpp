#include "tensors.h"

#include "bridge.h"
#include "rules.h"

namespace fastclone::python {

at::Tensor TensorCopies::start(PyObject* source) {
  const at::Tensor& tensor = unwrap(source);
  if (!is_readable(tensor) || !Rules::has_no_own_hooks(existing_dict(source))) return {};
  const bool elements_only = is_parameter(source);
  if (!elements_only && (!tensor.is_leaf() || tensor.grad().defined())) return {};
  if (!batch_) batch_.emplace();
  at::Tensor copy = elements_only ? batch_->add(tensor) : batch_->add_with_storage(tensor);
  if (tensor.requires_grad()) copy.set_requires_grad(true);
  return copy;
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
  const bool is_current =
      is_parameter(source) || (unwrap(source).has_storage() &&
                               waiting.source_storage.is_alias_of(unwrap(source).storage()));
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
