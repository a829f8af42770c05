// Shortcuts through trees of ordinary modules, described in fastclone/_C.pyi. Each
// gives None if anything needs a closer look.
#pragma once

#include <array>
#include <span>

#include "reading.h"

namespace fastclone::python {

// They recurse, and so leave a deeper tree to Python.
constexpr size_t kDeepest = 64;

// The fields of `shortcut_rules` in fastclone/_update/state.py, which must outlive this.
struct PairingRules {
  explicit PairingRules(PyObject* tuple) {
    if (PyTuple_GET_SIZE(tuple) < 5) raise_runtime_error("bad rules");
    PyObject** items = PySequence_Fast_ITEMS(tuple);
    judge = items[0];
    registries = {items[1], items[2], items[3]};
    non_persistent = items[4];
    unusual_attributes = {items + 5, items + PyTuple_GET_SIZE(tuple)};
  }

  // Given a module's class: None if it rules the shortcut out, else whether to mark it.
  PyObject* judge;
  // The attributes that hold a module's parameters, buffers and submodules.
  std::array<PyObject*, 3> registries;
  // The one that names its non-persistent buffers.
  PyObject* non_persistent;
  std::span<PyObject*> unusual_attributes;
};

// For two modules that have the same names in the same order.
Ref pair_by_position(PyObject* target, PyObject* source, const PairingRules& rules);

Ref list_by_name(PyObject* root, const PairingRules& rules);

struct PlaceRules {
  // Given a class: None unless it is an ordinary module's, else a set of its private names.
  PyObject* hidden_names;
  std::array<PyObject*, 3> registries;
  // A set of the attributes that every module has; a tuple of strings; the class Parameter.
  PyObject *fields, *endings, *parameter;
};

// `place` is a Place, as in fastclone/_graph/paths.py.
Ref places_in_tree(PyObject* place, const PlaceRules& rules);

}  // namespace fastclone::python
