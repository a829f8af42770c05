// The walker's copies of objects that have a __deepcopy__ or a reducer. Copying them here saves a
// few Python frames, and a reducer's object does not need the memo to be published.
#include <frameobject.h>

#include <algorithm>

#include "walker.h"

namespace fastclone::python {
namespace {

// The items of a tuple that read_recipe has made.
template <size_t kSize>
std::array<PyObject*, kSize> unpack(PyObject* tuple) {
  if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) != kSize) raise_runtime_error("bad recipe");
  std::array<PyObject*, kSize> items;
  std::copy_n(PySequence_Fast_ITEMS(tuple), kSize, items.begin());
  return items;
}

// An error's path is read from its traceback, in which native code leaves no frames.
void add_to_traceback(const Rules& rules, PyObject* object) {
  const CollectorPause::Break in_python;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyObject* frame =
      park_at_exit([&] { return PyObject_CallOneArg(rules.python.frame_copying, object); });
  PyErr_Restore(type, value, traceback);
  if (frame && PyFrame_Check(frame)) PyTraceBack_Here(reinterpret_cast<PyFrameObject*>(frame));
  Py_XDECREF(frame);
}

}  // namespace

Ref Walker::copy_by_protocol(PyObject* object) try {
  Ref hook = call_outside(rules_->python.getattr, object, deepcopy_name(), Py_None);
  // On the way into that call, the walker may have copied this object ahead of time.
  if (Ref offered = take_offer(object)) return offered;
  if (hook.get() == Py_None) return copy_reduced(object);
  if (PyMethod_Check(hook.get()) && PyMethod_GET_SELF(hook.get()) != object) {
    hook = call_outside(rules_->python.guard_hook, hook.get());
  }
  Ref copy = call_outside(hook, memo_.publish());
  if (copy.get() != object) memo_.remember(object, copy);
  return copy;
} catch (const PythonError&) {
  add_to_traceback(*rules_, object);
  throw;
}

Ref Walker::copy_arguments(PyObject* sequence) try {
  Ref copies = Ref::steal(PySequence_List(sequence));
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(copies.get()); ++i) {
    checked(PyList_SetItem(copies, i, visit(PyList_GET_ITEM(copies.get(), i)).release()));
  }
  return Ref::steal(PyList_AsTuple(copies));
} catch (const PythonError&) {
  // The standard library copies arguments in a generator, which turns StopIteration into this
  // error.
  if (PyErr_ExceptionMatches(PyExc_StopIteration)) {
    raise_runtime_error("generator raised StopIteration");
  }
  throw;
}

Ref Walker::call_with(PyObject* function, PyObject* arguments) {
  const Outside outside(*this);
  return Ref::steal(park_at_exit([&] { return PyObject_Call(function, arguments, nullptr); }));
}

Ref Walker::copy_reduced(PyObject* object) {
  const Ref recipe = call_outside(rules_->python.read_recipe, object);
  if (recipe.get() == Py_None) return Ref::borrow(object);
  const auto [make, arguments, state, items, pairs, contents] = unpack<6>(recipe);
  {
    const Outside outside(*this);
    prepare(contents);
  }
  const Ref new_arguments = copy_arguments(arguments);
  Ref copy = call_with(make, new_arguments);
  memo_.remember(object, copy);
  if (state != Py_None) {
    const Ref new_state = visit(state);
    call_outside(rules_->python.set_state, object, copy.get(), new_state.get());
  }
  if (items != Py_None) {
    while (const Ref item = next_outside(items)) {
      const Ref new_item = visit(item);
      call_outside(rules_->python.append, copy.get(), new_item.get());
    }
  }
  if (pairs != Py_None) {
    while (const Ref pair = next_outside(pairs)) {
      const auto [key, value] = unpack<2>(pair);
      const Ref new_key = visit(key);
      set_item(copy, new_key, visit(value));
    }
  }
  memo_.confirm(object, copy);
  return copy;
}

}  // namespace fastclone::python
