// How each class is copied. Python decides; this remembers the answers.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "ref.h"

namespace fastclone::python {

// Described in fastclone/_kinds.py.
enum class Kind : uint8_t {
  kAtom,
  kList,
  kTuple,
  kDict,
  kOrderedDict,
  kSet,
  kTensor,
  kParameter,
  kObject,
  kModule,
  kModuleWithSetter,
  kTransparent,
  kOpaque,
};

inline bool is_scalar(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  return object == Py_None || type == &PyUnicode_Type || type == &PyLong_Type ||
         type == &PyBool_Type || type == &PyFloat_Type;
}

class Rules {
 public:
  Rules(Ref classify, Ref set_state, PyObject* module_fields, PyObject* unusual_field,
        Ref copyreg_table, Ref copy_table);

  Kind kind_of(PyTypeObject* type);

  // Whether an instance's attributes leave its class's way of copying as it is.
  static bool has_no_own_hooks(PyObject* attributes);
  bool is_usual_module(PyObject* attributes) const;
  // Whether Module.__setstate__ would have nothing to add.
  bool has_all_module_fields(PyObject* attributes) const;

  // set_state(source, copy, state)
  const Ref set_state;

 private:
  Kind ask_python(PyTypeObject* type) const;

  // CPython gives a class a new tag whenever it or a base changes, so no entry can go stale.
  struct Answer {
    const PyTypeObject* type = nullptr;
    unsigned tag = 0;
    Kind kind = Kind::kOpaque;
  };
  std::array<Answer, 509> answers_;
  Ref classify_, unusual_field_, copyreg_table_, copy_table_;
  std::vector<Ref> module_fields_;
};

// Spares one walk from consulting the copy tables for every object.
class RecentKinds {
 public:
  explicit RecentKinds(Rules& rules) : rules_(rules) {}

  Kind of(PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    Entry& entry = entries_[(reinterpret_cast<uintptr_t>(type) * 0x9E3779B97F4A7C15u) >> 58];
    if (entry.type != type) {
      const Kind kind = rules_.kind_of(type);
      entry = {type, kind};
    }
    return entry.kind;
  }

  // To be called after any Python code has run.
  void forget() { entries_.fill({}); }

 private:
  struct Entry {
    const PyTypeObject* type = nullptr;
    Kind kind = Kind::kOpaque;
  };
  Rules& rules_;
  std::array<Entry, 64> entries_;
};

}  // namespace fastclone::python
