// What the parts of the Python module have in common. They are headers of bindings.cpp, so that
// torch's Python layer is compiled only once.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <atomic>

#include "bridge.h"

namespace fastclone::python {

// Batches and updates run so far.
inline std::atomic<size_t> native_calls{0};

inline Ref own(py::handle object) { return Ref::borrow(object.ptr()); }

inline py::object to_python(Ref object) {
  return py::reinterpret_steal<py::object>(object.release());
}

inline py::object to_list(std::vector<Ref> objects) {
  return to_python(list_of(std::move(objects)));
}

// The tensor in an exact Tensor or Parameter. Anything else gives an undefined tensor, which is not
// plain.
inline const at::Tensor& exact_tensor(py::handle object) {
  static const at::Tensor undefined;
  return THPVariable_CheckExact(object.ptr()) ? unwrap(object.ptr()) : undefined;
}

template <typename Work>
auto without_gil_if(bool is_slow, Work work) {
  // Taking the GIL back can mean waiting out another thread's whole turn.
  if (!is_slow) return work();
  PyThreadState* state = PyEval_SaveThread();
  std::optional<decltype(work())> result;
  std::exception_ptr failure;
  try {
    result.emplace(work());
  } catch (...) {
    failure = std::current_exception();
  }
  park_at_exit([&] { return PyEval_RestoreThread(state), true; });
  if (failure) std::rethrow_exception(failure);
  return std::move(*result);
}

}  // namespace fastclone::python
