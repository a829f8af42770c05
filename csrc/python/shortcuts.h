// Shortcuts through trees of ordinary modules, described in fastclone/_C.pyi.
#pragma once

#include <array>

#include "roles.h"

namespace fastclone::python {

// The recursive shortcuts leave a tree deeper than this to Python.
constexpr size_t kDeepest = 64;

// Pairs two modules as far as they have the same names in the same order. `ignored` may be null.
Ref pair_by_position(PyObject* target, PyObject* source, const ModuleRules& rules,
                     std::array<long, 2> roles, PyObject* ignored);

// Lists a module tree's state by name. None if Python must list it.
Ref list_by_name(PyObject* root, PyObject* path, const ModuleRules& rules, long roles);

struct PlaceRules {
  // Given a class: None unless it is an ordinary module's, else a set of its private names.
  PyObject* hidden_names;
  std::array<PyObject*, 3> registries;
  // A set of the attributes that every module has; a tuple of strings; the class Parameter.
  PyObject *fields, *endings, *parameter;
};

// Lists the places under `place`, a Place of fastclone/_graph/paths.py. None if Python must list
// them.
Ref places_in_tree(PyObject* place, const PlaceRules& rules);

}  // namespace fastclone::python
