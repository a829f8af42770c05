// How each class is copied. Python decides; this remembers the answers.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <array>
#include <cstdint>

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
  kHooked,
  kOpaque,
};

inline bool is_scalar(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  return object == Py_None || type == &PyUnicode_Type || type == &PyLong_Type ||
         type == &PyBool_Type || type == &PyFloat_Type;
}

class Rules {
 public:
  Rules(Ref classify, Ref set_state, Ref run_hook, Ref backfilled_fields, PyObject* unusual_field,
        Ref copyreg_table, Ref copy_table);

  Kind kind_of(PyTypeObject* type);

  // Whether an instance's attributes leave its class's way of copying as it is.
  static bool has_no_own_hooks(PyObject* attributes);
  bool is_usual_module(PyObject* attributes) const;
  // For a class of the module kind: whether its __setstate__ would have nothing to add.
  bool has_backfilled_fields(PyTypeObject* type, PyObject* state) const;

  // set_state(source, copy, state)
  const Ref set_state;
  // run_hook(source, memo) gives the copy, or itself if there is no hook after all.
  const Ref run_hook;

 private:
  struct Answer {
    const PyTypeObject* type;
    Kind kind;
    Ref backfilled_fields;
  };
  Answer ask_python(PyTypeObject* type) const;
  const Answer* known(const PyTypeObject* type) const;

  // By version tag. CPython gives a class a new one whenever it or a base changes, so no entry can
  // go stale.
  ska::flat_hash_map<unsigned, Answer> answers_;
  Ref classify_, backfilled_fields_, unusual_field_, copyreg_table_, copy_table_;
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
