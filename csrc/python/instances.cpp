// The walker's copies of tensors, modules, plain objects and methods, made without their hooks.
#include "bridge.h"
#include "walker.h"

namespace fastclone::python {
namespace {

// Sets __dict__ through its descriptor: in 3.13, attribute lookup misses a dict that
// PyObject_GenericSetDict has set.
void set_dict(PyObject* object, PyObject* dict) {
  static constinit Interned name("__dict__");
  checked(PyObject_GenericSetAttr(object, name.get(), dict));
}

// The entries of a dict that no other thread changes, on top of a stack that nested modules share.
class StackedFields {
 public:
  StackedFields(c10::SmallVectorImpl<Field>& stack, PyObject* dict)
      : stack_(stack), first_(stack.size()) {
    stack.resize(first_ + PyDict_GET_SIZE(dict));
    Py_ssize_t position = 0;
    for (Field& field : all()) PyDict_Next(dict, &position, &field.name, &field.value);
  }
  StackedFields(const StackedFields&) = delete;
  ~StackedFields() { stack_.resize(first_); }

  // The span is valid only until a nested module is copied, which may move the stack.
  std::span<Field> all() const { return {stack_.begin() + first_, stack_.end()}; }

 private:
  c10::SmallVectorImpl<Field>& stack_;
  size_t first_;
};

}  // namespace

// The copy already made of the tensor's storage. Null for a Parameter, whose copy has a storage of
// its own.
c10::Storage Walker::copied_storage_of(PyObject* tensor) const {
  if (!is_exact_tensor(tensor) || is_parameter(tensor) || !is_plain(unwrap(tensor))) return {};
  return memo_.find_storage(unwrap(tensor).storage());
}

Ref Walker::copy_tensor(PyObject* tensor, Category category, bool unshared) {
  at::Tensor data = unsurveyed_root_ ? tensors_.start(tensor) : tensors_.take(tensor);
  if (!data.defined() && !unsurveyed_root_ && !are_operators_observed()) {
    data = TensorCopies::view(tensor, copied_storage_of(tensor));
  }
  if (!data.defined()) data = TensorCopies::on_meta(tensor);
  if (!data.defined()) return {};
  const bool is_base = category == Category::kTensor, has_storage = is_base && !data.is_meta();
  if (has_storage && !memo_.remember_storage(unwrap(tensor).storage(), data.storage())) return {};
  Ref copy = wrap(std::move(data), Py_TYPE(tensor));
  if (is_base) {
    const Ref attributes = visit(Ref::steal(PyObject_GenericGetDict(tensor, nullptr)));
    set_dict(copy, attributes);
  }
  memo_.remember(tensor, copy, unshared);
  return copy;
}

Ref Walker::copy_method(PyObject* method) {
  const Ref self = visit(PyMethod_GET_SELF(method));
  Ref copy =
      call(reinterpret_cast<PyObject*>(&PyMethod_Type), PyMethod_GET_FUNCTION(method), self.get());
  memo_.remember(method, copy);
  return copy;
}

// A blank instance of the same class, or null if the memo puts another class in its place.
Ref Walker::start_instance(PyObject* instance, bool unshared) {
  PyTypeObject* type = Py_TYPE(instance);
  if (memo_.dict() && memo_.find(reinterpret_cast<PyObject*>(type))) return {};
  if (type->tp_finalize && unsurveyed_root_) {
    // The new instance's __del__ may run after an error, so all pending tensors are filled first.
    const Outside outside(*this);
  }
  Ref copy = Ref::steal(type->tp_alloc(type, 0));
  memo_.remember(instance, copy, unshared);
  return copy;
}

Ref Walker::copy_object(PyObject* object, bool unshared) {
  const Ref attributes = Ref::steal(PyObject_GenericGetDict(object, nullptr));
  if (!Rules::has_no_own_hooks(attributes)) return {};
  Ref copy = start_instance(object, unshared);
  if (!copy || PyDict_GET_SIZE(attributes.get()) == 0) return copy;
  const size_t calls_before = python_calls_;
  const Ref state = visit(attributes);
  // If no Python code ran meanwhile, the copy is still blank and setting its state is just this.
  if (python_calls_ == calls_before && PyDict_CheckExact(state.get())) {
    set_dict(copy, Ref::steal(PyDict_Copy(state)));
  } else {
    call_outside(rules_->python.set_state, object, copy.get(), state.get());
  }
  return copy;
}

Ref Walker::copy_module(PyObject* module, bool unshared) {
  Ref attributes = Ref::steal(PyObject_GenericGetDict(module, nullptr));
  if (!PyDict_CheckExact(attributes.get())) return {};
  attributes = stable_dict(std::move(attributes));
  // One reference is the module's, and the other is `attributes`.
  const bool owns_attributes = has_only(2, attributes);
  const StackedFields fields(fields_, attributes);
  const Fields verdict = rules_->judge_module(Py_TYPE(module), fields.all());
  if (verdict == Fields::kUnusual) return {};
  // Module.__getstate__ hands over a shallow copy, which keeps the fields alive.
  const Ref state = Ref::steal(PyDict_Copy(attributes));
  Ref copy = start_instance(module, unshared);
  if (!copy) return {};

  const size_t calls_before = python_calls_;
  for (size_t i = 0, count = fields.all().size(); i < count; ++i) {
    const auto [name, value] = fields.all()[i];
    if (!memo_.dict() && is_scalar(value)) continue;
    // One reference is from each of the two dicts.
    const Ref new_value = visit(value, owns_attributes && has_only(2, value));
    if (new_value.get() != value) checked(PyDict_SetItem(state, name, new_value));
  }
  if (python_calls_ == calls_before && verdict == Fields::kTakenAsTheyAre) {
    set_dict(copy, state);
  } else {
    call_outside(rules_->python.set_state, module, copy.get(), state.get());
  }
  return copy;
}

}  // namespace fastclone::python
