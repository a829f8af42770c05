#include "rules.h"

#include <iterator>

#include "collector.h"

namespace fastclone::python {
namespace {

constexpr const char* kKindNames[] = {
    "atom",   "list",      "tuple",  "dict",   "ordered dict",       "set",
    "tensor", "parameter", "object", "module", "module with setter", "transparent",
    "hooked", "opaque"};
static_assert(std::size(kKindNames) == static_cast<size_t>(Kind::kOpaque) + 1);

// Some classes are made for one module each, and their answers must not pile up.
constexpr size_t kMostAnswers = 4096;

bool is_dunder(PyObject* name) {
  const Py_ssize_t length = PyUnicode_GET_LENGTH(name);
  return length > 4 && PyUnicode_READ_CHAR(name, 1) == '_' && PyUnicode_READ_CHAR(name, 0) == '_' &&
         PyUnicode_READ_CHAR(name, length - 1) == '_';
}

}  // namespace

Rules::Rules(Ref classify, Ref set_state, Ref run_hook, Ref backfilled_fields,
             PyObject* unusual_field, Ref copyreg_table, Ref copy_table)
    : set_state(std::move(set_state)),
      run_hook(std::move(run_hook)),
      classify_(std::move(classify)),
      backfilled_fields_(std::move(backfilled_fields)),
      unusual_field_(Ref::borrow(unusual_field)),
      copyreg_table_(std::move(copyreg_table)),
      copy_table_(std::move(copy_table)) {}

Rules::Answer Rules::ask_python(PyTypeObject* type) const {
  const CollectorPause::Break in_python;
  PyObject* cls = reinterpret_cast<PyObject*>(type);
  const Ref name = call(classify_, cls);
  for (size_t i = 0; i < std::size(kKindNames); ++i) {
    if (PyUnicode_Check(name.get()) && PyUnicode_CompareWithASCIIString(name, kKindNames[i]) == 0) {
      const Kind kind = static_cast<Kind>(i);
      if (kind != Kind::kModule) return {type, kind, {}};
      return {type, kind, Ref::steal(PySequence_Tuple(call(backfilled_fields_, cls)))};
    }
  }
  PyErr_Format(PyExc_ValueError, "%R is not a kind", name.get());
  throw PythonError();
}

const Rules::Answer* Rules::known(const PyTypeObject* type) const {
  const auto found = answers_.find(type->tp_version_tag);
  return found != answers_.end() && found->second.type == type ? &found->second : nullptr;
}

Kind Rules::kind_of(PyTypeObject* type) {
  PyObject* cls = reinterpret_cast<PyObject*>(type);
  // Looking it up in a table would run its metaclass's code.
  if (Py_TYPE(cls)->tp_hash != PyType_Type.tp_hash) return Kind::kOpaque;
  // Any lookup assigns the tag.
  if (type->tp_version_tag == 0) _PyType_Lookup(type, unusual_field_);
  Kind kind;
  if (const Answer* answer = known(type)) {
    kind = answer->kind;
  } else {
    const unsigned tag = type->tp_version_tag;
    Answer fresh = ask_python(type);
    kind = fresh.kind;
    if (answers_.size() >= kMostAnswers) answers_.clear();
    if (tag != 0) answers_[tag] = std::move(fresh);
  }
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

bool Rules::has_backfilled_fields(PyTypeObject* type, PyObject* state) const {
  const Answer* answer = known(type);
  if (!answer || !answer->backfilled_fields) return false;
  PyObject* fields = answer->backfilled_fields;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(fields); ++i) {
    if (!checked(PyDict_Contains(state, PyTuple_GET_ITEM(fields, i)))) return false;
  }
  return true;
}

}  // namespace fastclone::python
