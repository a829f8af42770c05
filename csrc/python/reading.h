// Reads objects that another thread may be changing.
//
// With the GIL, nothing changes until Python code is called, so these helpers borrow and cost
// nothing. Without it, each read locks its container and holds what it finds.
#pragma once

#include <mutex>

#include "../cpu/prefetch.h"
#include "ref.h"

namespace fastclone::python {

#ifdef Py_GIL_DISABLED

constexpr bool kHasGil = false;

// A reference that is good until this thread runs Python code, or changes its container.
using Borrowed = Ref;
inline Borrowed borrowed(PyObject* object) { return Ref::borrow(object); }

// Guards one of fastclone's own tables. Its holder must drop no reference and take none of
// CPython's locks: either could wait for a collection or a fork, which waits for the threads that
// are blocked here.
using TableMutex = std::mutex;

class Locked {
 public:
  explicit Locked(PyObject* container) { PyCriticalSection_Begin(&section_, container); }
  Locked(const Locked&) = delete;
  ~Locked() { PyCriticalSection_End(&section_); }

 private:
  PyCriticalSection section_;
};

#else

constexpr bool kHasGil = true;

using Borrowed = PyObject*;
inline Borrowed borrowed(PyObject* object) { return object; }

struct TableMutex {
  void lock() {}
  void unlock() {}
};

struct Locked {
  explicit Locked(PyObject*) {}
};

#endif

// Whether `object` has exactly this many references. Always false without the GIL, where a count is
// stale once it is read.
inline bool has_only(Py_ssize_t references, PyObject* object) {
  return kHasGil && Py_REFCNT(object) == references;
}

// The item of a list or a tuple at `index`, or null past its end.
inline Borrowed item_at(PyObject* sequence, Py_ssize_t index) {
  const Locked locked(sequence);
  return borrowed(index < Py_SIZE(sequence) ? PySequence_Fast_GET_ITEM(sequence, index) : nullptr);
}

// Steps through a dict: `for (Entry entry(dict); entry.next();)`.
class Entry {
 public:
  explicit Entry(PyObject* dict) : dict_(dict) {}

  bool next() {
    // The last key and value are dropped before locking, since that may run a finalizer.
    if constexpr (!kHasGil) key = value = {};
    const Locked locked(dict_);
    PyObject *found_key, *found_value;
    if (!PyDict_Next(dict_, &position_, &found_key, &found_value)) return false;
    key = borrowed(found_key);
    value = borrowed(found_value);
    return true;
  }

  Borrowed key = {}, value = {};

 private:
  PyObject* dict_;
  Py_ssize_t position_ = 0;
};

// An exact dict's entries, in a dict that no other thread changes.
inline Ref stable_dict(Ref dict) {
  return kHasGil ? std::move(dict) : Ref::steal(PyDict_Copy(dict));
}

// The dict's value for `key`, or null if the key is absent.
inline Borrowed peek(PyObject* dict, PyObject* key) {
#ifdef Py_GIL_DISABLED
  PyObject* value;
  return checked(PyDict_GetItemRef(dict, key, &value)) ? Ref::steal(value) : Ref();
#else
  PyObject* value = PyDict_GetItemWithError(dict, key);
  if (!value && PyErr_Occurred()) throw PythonError();
  return value;
#endif
}

inline Ref lookup(PyObject* dict, PyObject* key) { return Ref::borrow(peek(dict, key)); }

// Looks one interned name up in many dicts that mostly have it at the same position, as modules
// have their fields. Reading that position takes a third of the time of a hash lookup.
class UsualPlace {
 public:
  explicit UsualPlace(PyObject* name) : name_(name) {}

  Borrowed in(PyObject* dict) {
    if constexpr (kHasGil) {
      PyObject *key, *value;
      Py_ssize_t next = position_;
      if (PyDict_Next(dict, &next, &key, &value) && key == name_) return borrowed(value);
      // Without a limit, dicts that all differ would each be searched through.
      if (searches_left_ > 0) --searches_left_, search(dict);
    }
    return peek(dict, name_);
  }

 private:
  void search(PyObject* dict) {
    PyObject* key;
    for (Py_ssize_t at = 0, next = 0; PyDict_Next(dict, &next, &key, nullptr); at = next) {
      if (key == name_) position_ = at;
    }
  }

  PyObject* name_;
  Py_ssize_t position_ = 0;
  int searches_left_ = 4;
};

// As `dict.setdefault`.
inline Ref set_default(PyObject* dict, PyObject* key, PyObject* otherwise) {
#ifdef Py_GIL_DISABLED
  PyObject* value;
  checked(PyDict_SetDefaultRef(dict, key, otherwise, &value));
  return Ref::steal(value);
#else
  return Ref::steal(Py_XNewRef(PyDict_SetDefault(dict, key, otherwise)));
#endif
}

// An object's __dict__, or null if it has not needed one yet.
inline Borrowed existing_dict(PyObject* object) {
  PyObject** slot = _PyObject_GetDictPtr(object);
#ifdef Py_GIL_DISABLED
  const bool exists = slot && __atomic_load_n(slot, __ATOMIC_RELAXED);
  return exists ? Ref::steal(PyObject_GenericGetDict(object, nullptr)) : Ref();
#else
  return slot ? *slot : nullptr;
#endif
}

// Since Python 3.11 an instance's dict is found through the words before it.
inline void prefetch_instance(PyObject* object) {
  prefetch(object, kCacheLine, -ptrdiff_t{kCacheLine / 2});
}

// Prefetches a dict's first entries. They follow the hash table, which grows with the dict.
inline void prefetch_entries(PyObject* object) {
  if (!object || !PyDict_Check(object) || PyDict_GET_SIZE(object) == 0) return;
  const auto* dict = reinterpret_cast<PyDictObject*>(object);
  prefetch(dict->ma_keys, (PyDict_GET_SIZE(object) > 8 ? 5 : 2) * kCacheLine);
  if (dict->ma_values) prefetch(dict->ma_values, 3 * kCacheLine, -ptrdiff_t{kCacheLine / 2});
}

inline bool has_attributes(PyObject* object) {
  const Borrowed held = existing_dict(object);
  PyObject* attributes = held;
  return attributes && PyDict_GET_SIZE(attributes) > 0;
}

}  // namespace fastclone::python
