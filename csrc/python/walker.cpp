#include "walker.h"

#include "bridge.h"
#include "collector.h"

namespace fastclone::python {
namespace {

// Past this much C stack, the general path goes on alone, under Python's recursion limit.
constexpr ptrdiff_t kStackBudget = 96 << 10;

thread_local const char* stack_start = nullptr;

const char* stack_position() { return static_cast<const char*>(__builtin_frame_address(0)); }

bool exceeds_budget(const char* start) { return std::abs(start - stack_position()) > kStackBudget; }

// Whether torch's copy of it is nothing but its bytes, its layout and requires_grad.
bool is_batchable(PyObject* object, Kind kind) {
  const at::Tensor& tensor = unwrap(object);
  return is_readable(tensor) && Rules::has_no_own_hooks(existing_dict(object)) &&
         (kind == Kind::kParameter || (tensor.is_leaf() && !tensor.grad().defined()));
}

// Through the descriptor: in 3.13, attribute lookup misses a dict set by PyObject_GenericSetDict.
void set_dict(PyObject* object, PyObject* dict) {
  static PyObject* const name = Ref::steal(PyUnicode_InternFromString("__dict__")).release();
  checked(PyObject_GenericSetAttr(object, name, dict));
}

[[noreturn]] void raise_changed(const char* message) {
  PyErr_SetString(PyExc_RuntimeError, message);
  throw PythonError();
}

}  // namespace

// One entry from Python.
class Walker::Visit {
 public:
  explicit Visit(Walker& walker) : walker_(walker), outermost_(!stack_start) {
    if (outermost_) stack_start = stack_position();
    walker_.stack_start_ = stack_start;
    walker_.kinds_.forget();
  }
  ~Visit() {
    if (outermost_) stack_start = nullptr;
  }

 private:
  Walker& walker_;
  bool outermost_;
  CollectorPause pause_;
};

// Surrounds anything that may run Python code.
class Walker::Outside {
 public:
  explicit Outside(Walker& walker) : walker_(walker) { ++walker_.python_calls_; }
  ~Outside() { walker_.kinds_.forget(); }

 private:
  Walker& walker_;
  CollectorPause::Break break_;
};

Walker::Walker(std::shared_ptr<Rules> rules, Ref make_general, PyObject* memo)
    : rules_(std::move(rules)),
      kinds_(*rules_),
      survey_(*rules_, /*raw=*/false),
      memo_(memo),
      make_general_(std::move(make_general)) {}

bool Walker::is_too_deep() { return stack_start && exceeds_budget(stack_start); }

void Walker::close() {
  general_ = {};
  make_general_ = {};
  waiting_.clear();
}

void Walker::prepare(PyObject* root) {
  std::vector<Ref> sources = survey_.scan(root, memo_.dict()).tensors;
  if (sources.empty() || are_operators_observed()) return;
  kinds_.forget();
  std::vector<Request> requests;
  requests.reserve(sources.size());
  waiting_.reserve(waiting_.size() + sources.size());
  for (Ref& source : sources) {
    const Kind kind = kinds_.of(source);
    if ((kind != Kind::kTensor && kind != Kind::kParameter) || !is_batchable(source, kind))
      continue;
    requests.push_back({unwrap(source), /*whole_storage=*/kind == Kind::kTensor});
    std::swap(sources[requests.size() - 1], source);
  }
  if (requests.empty()) return;
  Batch batch(requests);
  std::vector<at::Tensor> copies = fill(batch);
  for (size_t i = 0; i < requests.size(); ++i) {
    const auto& request = requests[i];
    if (request.source.requires_grad()) copies[i].set_requires_grad(true);
    const PyObject* key = sources[i];
    waiting_[key] = {std::move(sources[i]),
                     {},
                     std::move(copies[i]),
                     request.whole_storage ? request.source.storage() : c10::Storage()};
  }
}

void Walker::offer(PyObject* source, PyObject* copy) {
  waiting_[source] = {Ref::borrow(source), Ref::borrow(copy), {}, {}};
}

Ref Walker::copy(PyObject* object) {
  const Visit entered(*this);
  return visit(object);
}

Ref Walker::hand_over(const char* method, PyObject* object) {
  PyObject* memo = memo_.publish();
  const Outside outside(*this);
  if (!make_general_) raise_changed("this copy has already finished");
  if (!general_) general_ = call(make_general_, wrap(shared_from_this()).get(), memo);
  return call(Ref::steal(PyObject_GetAttrString(general_, method)), object);
}

Ref Walker::visit(PyObject* object, bool unshared) {
  // Before 3.14, the standard library lets the memo replace even an atom.
  const bool memo_has_atoms = PY_VERSION_HEX < 0x030E0000 && memo_.dict();
  if (!memo_has_atoms && is_scalar(object)) return Ref::borrow(object);
  const Kind kind = kinds_.of(object);
  const bool is_atom = kind == Kind::kAtom;
  if (is_atom ? memo_has_atoms : !unshared || memo_.dict()) {
    if (Ref known = memo_.find(object)) return known;
  }
  if (is_atom) return Ref::borrow(object);
  if (exceeds_budget(stack_start_)) return hand_over("copy_deep", object);

  const size_t calls_before = python_calls_;
  Ref copy = copy_known(object, kind, unshared);
  if (!copy) return hand_over("copy_unknown", object);
  // A part's hook may have changed this entry, which then held only until now.
  if (python_calls_ != calls_before && copy.get() != object) memo_.confirm(object, copy);
  return copy;
}

// Null for what only the general path can copy.
Ref Walker::copy_known(PyObject* object, Kind kind, bool unshared) {
  switch (kind) {
    case Kind::kList:
      return copy_list(object, unshared);
    case Kind::kTuple:
      return copy_tuple(object);
    case Kind::kDict:
      return copy_dict(object, unshared);
    case Kind::kOrderedDict:
      return copy_ordered_dict(object, unshared);
    case Kind::kSet:
      return copy_set(object, unshared);
    case Kind::kTensor:
    case Kind::kParameter:
      return copy_tensor(object, kind);
    case Kind::kObject:
    case Kind::kModule:
    case Kind::kModuleWithSetter:
      return copy_instance(object, kind);
    case Kind::kHooked:
      return copy_by_hook(object);
    default:
      return take_offer(object);
  }
}

Ref Walker::copy_by_hook(PyObject* object) {
  PyObject* memo = memo_.publish();
  const Outside outside(*this);
  Ref copy = call(rules_->run_hook, object, memo);
  if (copy.get() == rules_->run_hook.get()) return {};
  if (copy.get() != object) memo_.remember(object, copy);
  return copy;
}

Ref Walker::take_offer(PyObject* object) {
  const auto found = waiting_.find(object);
  if (found == waiting_.end() || !found->second.finished) return {};
  Ref copy = found->second.finished;
  if (copy.get() != object) memo_.remember(object, copy);
  return copy;
}

Ref Walker::copy_list(PyObject* list, bool unshared) {
  Ref copy = Ref::steal(PyList_New(0));
  memo_.remember(list, copy, unshared);
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); ++i) {
    checked(PyList_Append(copy, visit(Ref::borrow(PyList_GET_ITEM(list, i)))));
  }
  return copy;
}

Ref Walker::copy_tuple(PyObject* tuple) {
  // A list, because a hook must not find a half-filled tuple through the collector.
  Ref items;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
    Ref item = visit(PyTuple_GET_ITEM(tuple, i));
    if (item.get() == PyTuple_GET_ITEM(tuple, i)) continue;
    if (!items) items = Ref::steal(PySequence_List(tuple));
    checked(PyList_SetItem(items, i, item.release()));
  }
  if (!items) return Ref::borrow(tuple);
  // An item may lead back to this tuple, and then has copied it.
  if (Ref known = memo_.find(tuple)) return known;
  Ref copy = Ref::steal(PyList_AsTuple(items));
  memo_.remember(tuple, copy);
  return copy;
}

void Walker::set_item(PyObject* dict, PyObject* key, PyObject* value) {
  if (is_scalar(key)) {
    checked(PyObject_SetItem(dict, key, value));
  } else {
    const Outside hashing(*this);
    checked(park_at_exit([&] { return PyObject_SetItem(dict, key, value); }));
  }
}

Ref Walker::copy_dict(PyObject* dict, bool unshared) {
  Ref copy = Ref::steal(PyDict_New());
  memo_.remember(dict, copy, unshared);
  const Py_ssize_t size = PyDict_GET_SIZE(dict);
  PyObject *key, *value;
  for (Py_ssize_t position = 0, count = 0; PyDict_Next(dict, &position, &key, &value);) {
    if (++count > size) raise_changed("dictionary keys changed during iteration");
    const Ref held_key = Ref::borrow(key);
    // The value goes first, as in `y[deepcopy(key)] = deepcopy(value)`.
    const Ref new_value = visit(Ref::borrow(value));
    set_item(copy, visit(held_key), new_value);
    if (PyDict_GET_SIZE(dict) != size) raise_changed("dictionary changed size during iteration");
  }
  return copy;
}

Ref Walker::copy_ordered_dict(PyObject* dict, bool unshared) {
  PyObject* attributes = existing_dict(dict);
  if (attributes && PyDict_GET_SIZE(attributes) > 0) return {};
  Ref copy = Ref::steal(PyODict_New());
  memo_.remember(dict, copy, unshared);
  if (PyDict_GET_SIZE(dict) == 0) return copy;
  const Ref items = Ref::steal(PyObject_GetIter(Ref::steal(PyObject_CallMethod(dict, "items", 0))));
  const auto next = [&] {
    const Outside hashing(*this);
    return park_at_exit([&] { return PyIter_Next(items); });
  };
  while (PyObject* pair = next()) {
    const Ref item = Ref::steal(pair);
    const Ref key = visit(PyTuple_GET_ITEM(pair, 0));
    set_item(copy, key, visit(PyTuple_GET_ITEM(pair, 1)));
  }
  if (PyErr_Occurred()) throw PythonError();
  return copy;
}

Ref Walker::copy_set(PyObject* set, bool unshared) {
  Ref copy;
  if (PySet_GET_SIZE(set) == 0) {
    copy = Ref::steal(PySet_New(nullptr));
  } else {
    const Ref members = visit(Ref::steal(PySequence_List(set)));
    const Outside hashing(*this);
    copy = call(reinterpret_cast<PyObject*>(&PySet_Type), members.get());
  }
  memo_.remember(set, copy, unshared);
  return copy;
}

Ref Walker::copy_tensor(PyObject* tensor, Kind kind) {
  const auto found = waiting_.find(tensor);
  if (found == waiting_.end() || found->second.finished) return take_offer(tensor);
  Waiting waiting = std::move(found->second);
  waiting_.erase(found);
  Ref copy;
  if (kind == Kind::kParameter) {
    copy = wrap(std::move(waiting.batched), Py_TYPE(tensor));
  } else {
    if (!waiting.source_storage ||
        !memo_.remember_storage(waiting.source_storage, waiting.batched.storage())) {
      return {};
    }
    copy = wrap(std::move(waiting.batched), Py_TYPE(tensor));
    if (existing_dict(tensor) || memo_.dict()) {
      const Ref attributes = visit(Ref::steal(PyObject_GenericGetDict(tensor, nullptr)));
      set_dict(copy, attributes);
    }
  }
  memo_.remember(tensor, copy);
  return copy;
}

// Module.__getstate__ hands over a shallow copy of __dict__, which nothing else can refer to.
Ref Walker::copy_module_state(PyObject* attributes) {
  // One reference is the module's and one our caller's.
  const bool is_private = Py_REFCNT(attributes) == 2;
  Ref state = Ref::steal(PyDict_Copy(attributes));
  PyObject *name, *value;
  for (Py_ssize_t position = 0; PyDict_Next(state, &position, &name, &value);) {
    if (!memo_.dict() && is_scalar(value)) continue;
    // One reference is from each of the two dicts.
    const bool unshared = is_private && Py_REFCNT(value) == 2;
    const Ref copy = visit(value, unshared);
    if (copy.get() != value) checked(PyDict_SetItem(state, name, copy));
  }
  return state;
}

Ref Walker::copy_instance(PyObject* instance, Kind kind) {
  const Ref attributes = Ref::steal(PyObject_GenericGetDict(instance, nullptr));
  const bool is_module = kind != Kind::kObject;
  if (!(is_module ? rules_->is_usual_module(attributes) : Rules::has_no_own_hooks(attributes))) {
    return {};
  }
  PyTypeObject* type = Py_TYPE(instance);
  // The class is copied too, so the memo can put another in its place.
  if (memo_.dict() && memo_.find(reinterpret_cast<PyObject*>(type))) return {};
  Ref copy = Ref::steal(type->tp_alloc(type, 0));
  memo_.remember(instance, copy);
  if (!is_module && PyDict_GET_SIZE(attributes.get()) == 0) return copy;

  const size_t calls_before = python_calls_;
  const Ref state = is_module ? copy_module_state(attributes) : visit(attributes);
  // If no Python code ran meanwhile, the copy is still blank and setting its state is just this.
  const bool is_blank = python_calls_ == calls_before;
  if (is_blank && kind == Kind::kModule && rules_->has_backfilled_fields(type, state)) {
    set_dict(copy, state);
  } else if (is_blank && kind == Kind::kObject && PyDict_CheckExact(state.get())) {
    set_dict(copy, Ref::steal(PyDict_Copy(state)));
  } else {
    const Outside outside(*this);
    call(rules_->set_state, instance, copy.get(), state.get());
  }
  return copy;
}

}  // namespace fastclone::python
