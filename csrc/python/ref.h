// Ownership and errors for code that uses CPython's API directly, where pybind11 would cost too
// much: per object at run time, and per file at build time.
#pragma once

#include <Python.h>
#include <c10/macros/Macros.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

namespace fastclone::python {

// Thrown when a Python exception is already set.
struct PythonError {};

inline int checked(int status) {
  if (status < 0) throw PythonError();
  return status;
}

[[noreturn]] inline void raise_runtime_error(const char* message) {
  PyErr_SetString(PyExc_RuntimeError, message);
  throw PythonError();
}

// Wraps a C call that may wait for the GIL. At exit, CPython ends a daemon thread that asks for the
// GIL by unwinding its stack, which would run destructors that need the GIL. This makes the thread
// sleep for ever instead.
template <typename Call>
auto park_at_exit(Call c_call) {
  struct Guard {
    bool unwinding = true;
    ~Guard() {
      while (unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } guard;
  auto result = c_call();
  guard.unwinding = false;
  return result;
}

// Not inlined, so that the thread parks before unwinding reaches a noexcept destructor and aborts.
C10_NOINLINE inline void drop_last_reference(PyObject* object) {
  park_at_exit([&] { return Py_DecRef(object), true; });
}

class Ref {
 public:
  Ref() = default;
  Ref(const Ref& other) : object_(other.object_) { Py_XINCREF(object_); }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  C10_ALWAYS_INLINE ~Ref() {
    if (object_ && Py_REFCNT(object_) == 1) {
      drop_last_reference(object_);
    } else {
      Py_XDECREF(object_);
    }
  }

  // Takes the result of a call that returns a new reference, or null on error.
  static Ref steal(PyObject* object) {
    if (!object) throw PythonError();
    return Ref(object);
  }
  static Ref borrow(PyObject* object) {
    Py_XINCREF(object);
    return Ref(object);
  }

  operator PyObject*() const { return object_; }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  explicit Ref(PyObject* object) : object_(object) {}
  PyObject* object_ = nullptr;
};

// A string that is made at first use and never freed. A static's own guard could deadlock: without
// the GIL, interning may wait for a collection, which waits for the threads that the guard blocks.
class Interned {
 public:
  constexpr explicit Interned(const char* text) : text_(text) {}

  PyObject* get() {
    if (PyObject* made = object_.load(std::memory_order_acquire)) return made;
    return object_ = Ref::steal(PyUnicode_InternFromString(text_)).release();
  }

 private:
  const char* text_;
  std::atomic<PyObject*> object_{nullptr};
};

inline Ref id_of(const void* object) {
  return Ref::steal(PyLong_FromVoidPtr(const_cast<void*>(object)));
}

template <typename... Arguments>
Ref call(PyObject* function, Arguments... arguments) {
  PyObject* const array[] = {arguments...};
  return Ref::steal(park_at_exit(
      [&] { return PyObject_Vectorcall(function, array, sizeof...(arguments), nullptr); }));
}

inline Ref list_of(std::vector<Ref> objects) {
  Ref list = Ref::steal(PyList_New(objects.size()));
  for (size_t i = 0; i < objects.size(); ++i) PyList_SET_ITEM(list.get(), i, objects[i].release());
  return list;
}

template <typename... Refs>
Ref tuple_of(const Refs&... items) {
  return Ref::steal(PyTuple_Pack(sizeof...(items), items.get()...));
}

}  // namespace fastclone::python
