// The entry point of deepcopy.
#include "../memory/pages.h"
#include "bridge.h"
#include "walker.h"

namespace fastclone::python {
namespace {

using HeldRules = std::shared_ptr<Rules>;

HeldRules* rules_in(PyObject* capsule) {
  return static_cast<HeldRules*>(PyCapsule_GetPointer(capsule, nullptr));
}

// Bound without pybind11, whose dispatch costs more than copying a small object. `self` holds a
// capsule that points to the rules, the general path's factory, and what to return on declining.
PyObject* deepcopy(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "expected an object and a memo");
  PyObject *root = arguments[0], *memo = arguments[1];
  if ((memo != Py_None && !PyDict_CheckExact(memo)) || Walker::declines(root)) {
    return Py_NewRef(PyTuple_GET_ITEM(self, 2));
  }
  const OneCopy scope;
  std::shared_ptr<Walker> walker;
  PyObject* copy = nullptr;
  try {
    PyObject* dict = memo == Py_None ? nullptr : memo;
    if (const auto outer = Walker::using_memo(dict)) {
      return outer->deepcopy(root).release();
    }
    walker =
        std::make_shared<Walker>(*rules_in(PyTuple_GET_ITEM(self, 0)),
                                 Ref::borrow(PyTuple_GET_ITEM(self, 1)), dict, /*goes_deep=*/false);
    copy = walker->deepcopy(root).release();
  } catch (const PythonError&) {
  } catch (const std::exception&) {
    set_python_error(std::current_exception());
  }
  if (walker) walker->close();
  return copy;
}

}  // namespace

Ref bind_deepcopy(HeldRules rules, const Ref& make_general, const Ref& declined) {
  static PyMethodDef definition = {
      "deepcopy", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(deepcopy)),
      METH_FASTCALL, nullptr};
  const Ref held = Ref::steal(PyCapsule_New(new HeldRules(std::move(rules)), nullptr,
                                            [](PyObject* capsule) { delete rules_in(capsule); }));
  return Ref::steal(PyCFunction_New(&definition, tuple_of(held, make_general, declined)));
}

}  // namespace fastclone::python
