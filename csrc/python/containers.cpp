// The walker's copies of builtin containers.
#include <algorithm>

#include "walker.h"

namespace fastclone::python {
namespace {

// Whether all items are scalars, whose hashing and comparing runs no Python code.
bool are_scalars(PyObject* list) {
  const Locked locked(list);
  PyObject** items = PySequence_Fast_ITEMS(list);
  return std::all_of(items, items + PyList_GET_SIZE(list), is_scalar);
}

bool has_scalar_keys(PyObject* dict) {
  for (Entry entry(dict); entry.next();) {
    if (!is_scalar(entry.key)) return false;
  }
  return true;
}

// The iterator's next item, or null at its end.
Ref next(PyObject* iterator) {
  PyObject* item = park_at_exit([&] { return PyIter_Next(iterator); });
  return item || PyErr_Occurred() ? Ref::steal(item) : Ref();
}

}  // namespace

Ref Walker::copy_list(PyObject* list, bool unshared) {
  Ref copy = Ref::steal(PyList_New(0));
  memo_.remember(list, copy, unshared);
  for (Py_ssize_t i = 0; const Ref item = Ref::borrow(item_at(list, i)); ++i) {
    // One reference is the list's, and the other is `item`.
    checked(PyList_Append(copy, visit(item, has_only(2, item))));
  }
  return copy;
}

Ref Walker::copy_tuple(PyObject* tuple) {
  // The items gather in a list, so that no hook finds a half-filled tuple through the collector.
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

Ref Walker::copy_named_tuple(PyObject* tuple) {
  const Ref items = copy_arguments(tuple);
  // An item has led back to this tuple, so the copy protocol decides what its copy is.
  if (memo_.find(tuple)) return {};
  const Ref arguments = tuple_of(items);
  Ref copy = Ref::steal(PyTuple_Type.tp_new(Py_TYPE(tuple), arguments, nullptr));
  memo_.remember(tuple, copy);
  return copy;
}

void Walker::set_item(PyObject* mapping, PyObject* key, PyObject* value) {
  if (is_scalar(key) && (PyDict_CheckExact(mapping) || PyODict_CheckExact(mapping))) {
    checked(PyObject_SetItem(mapping, key, value));
  } else {
    const Outside outside(*this);
    checked(park_at_exit([&] { return PyObject_SetItem(mapping, key, value); }));
  }
}

Ref Walker::next_outside(PyObject* iterator) {
  const Outside outside(*this);
  return next(iterator);
}

Ref Walker::copy_dict(PyObject* dict, bool unshared) {
  Ref copy = Ref::steal(PyDict_New());
  memo_.remember(dict, copy, unshared);
  const Py_ssize_t size = PyDict_GET_SIZE(dict);
  if (size == 0) return copy;
  Py_ssize_t count = 0;
  for (Entry entry(dict); entry.next();) {
    if (++count > size) raise_runtime_error("dictionary keys changed during iteration");
    const Ref held_key = Ref::borrow(entry.key);
    // A shared dict may be a module's __dict__, whose values are met again through the module.
    const bool is_value_unshared = unshared && has_only(1, entry.value);
    // The value goes first, as in `y[deepcopy(key)] = deepcopy(value)`.
    const Ref new_value = visit(Ref::borrow(entry.value), is_value_unshared);
    set_item(copy, visit(held_key), new_value);
    if (PyDict_GET_SIZE(dict) != size) {
      raise_runtime_error("dictionary changed size during iteration");
    }
  }
  return copy;
}

Ref Walker::copy_ordered_dict(PyObject* dict, bool unshared) {
  if (has_attributes(dict)) return {};
  Ref copy = Ref::steal(PyODict_New());
  memo_.remember(dict, copy, unshared);
  if (PyDict_GET_SIZE(dict) == 0) return copy;
  // An OrderedDict's iterator hashes each key, which may run Python code.
  const bool hashes_natively = has_scalar_keys(dict);
  const Ref items = Ref::steal(PyObject_GetIter(Ref::steal(PyObject_CallMethod(dict, "items", 0))));
  while (const Ref pair = hashes_natively ? next(items) : next_outside(items)) {
    const Ref key = visit(PyTuple_GET_ITEM(pair.get(), 0));
    set_item(copy, key, visit(PyTuple_GET_ITEM(pair.get(), 1)));
  }
  return copy;
}

Ref Walker::copy_set(PyObject* set, bool unshared) {
  Ref copy;
  if (PySet_GET_SIZE(set) == 0) {
    copy = Ref::steal(PySet_New(nullptr));
  } else {
    // A set's reducer passes the members as one list, so they are copied in the same way.
    const Ref listed = Ref::steal(PySequence_List(set));
    const Ref arguments = copy_arguments(Ref::steal(PyTuple_Pack(1, listed.get())));
    PyObject* members = PyTuple_GET_ITEM(arguments.get(), 0);
    copy = PyList_CheckExact(members) && are_scalars(members)
               ? Ref::steal(PySet_New(members))
               : call_with(reinterpret_cast<PyObject*>(&PySet_Type), arguments);
  }
  memo_.remember(set, copy, unshared);
  return copy;
}

}  // namespace fastclone::python
