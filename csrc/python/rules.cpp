#include "rules.h"

#include <iterator>

#include "collector.h"

namespace fastclone::python {
namespace {

constexpr const char* kKindNames[] = {
    "atom",   "list",      "tuple",  "dict",   "ordered dict",       "set",
    "tensor", "parameter", "object", "module", "module with setter", "transparent",
    "opaque"};
static_assert(std::size(kKindNames) == static_cast<size_t>(Kind::kOpaque) + 1);

bool is_dunder(PyObject* name) {
  const Py_ssize_t length = PyUnicode_GET_LENGTH(name);
  return length > 4 && PyUnicode_READ_CHAR(name, 1) == '_' && PyUnicode_READ_CHAR(name, 0) == '_' &&
         PyUnicode_READ_CHAR(name, length - 1) == '_';
}

}  // namespace

Rules::Rules(Ref classify, Ref set_state, PyObject* module_fields, PyObject* unusual_field,
             Ref copyreg_table, Ref copy_table)
    : set_state(std::move(set_state)),
      classify_(std::move(classify)),
      unusual_field_(Ref::borrow(unusual_field)),
      copyreg_table_(std::move(copyreg_table)),
      copy_table_(std::move(copy_table)) {
  for (Py_ssize_t i = 0; i < PyTuple_Size(module_fields); ++i) {
    module_fields_.push_back(Ref::borrow(PyTuple_GetItem(module_fields, i)));
  }
}

Kind Rules::ask_python(PyTypeObject* type) const {
  const CollectorPause::Break in_python;
  const Ref name = call(classify_, reinterpret_cast<PyObject*>(type));
  for (size_t i = 0; i < std::size(kKindNames); ++i) {
    if (PyUnicode_Check(name.get()) && PyUnicode_CompareWithASCIIString(name, kKindNames[i]) == 0) {
      return static_cast<Kind>(i);
    }
  }
  PyErr_Format(PyExc_ValueError, "%R is not a kind", name.get());
  throw PythonError();
}

Kind Rules::kind_of(PyTypeObject* type) {
  PyObject* cls = reinterpret_cast<PyObject*>(type);
  // Looking it up in a table would run its metaclass's code.
  if (Py_TYPE(cls)->tp_hash != PyType_Type.tp_hash) return Kind::kOpaque;
  // Any lookup assigns the tag.
  if (type->tp_version_tag == 0) _PyType_Lookup(type, unusual_field_);
  const unsigned tag = type->tp_version_tag;
  Answer& answer = answers_[tag % answers_.size()];
  if (tag == 0 || answer.tag != tag || answer.type != type) {
    const Kind kind = ask_python(type);
    answer = {type, tag, kind};
  }
  const Kind kind = answer.kind;
  const bool is_registered =
      kind > Kind::kDict &&
      (lookup(copyreg_table_, cls) || (type != &PyMethod_Type && lookup(copy_table_, cls)));
  return is_registered ? Kind::kOpaque : kind;
}

bool Rules::has_no_own_hooks(PyObject* attributes) {
  if (!attributes) return true;
  if (!PyDict_CheckExact(attributes)) return false;
  PyObject* name;
  for (Py_ssize_t position = 0; PyDict_Next(attributes, &position, &name, nullptr);) {
    if (!PyUnicode_CheckExact(name) || is_dunder(name)) return false;
  }
  return true;
}

bool Rules::is_usual_module(PyObject* attributes) const {
  return has_no_own_hooks(attributes) && !lookup(attributes, unusual_field_);
}

bool Rules::has_all_module_fields(PyObject* attributes) const {
  for (const Ref& field : module_fields_) {
    if (!checked(PyDict_Contains(attributes, field))) return false;
  }
  return true;
}

}  // namespace fastclone::python
