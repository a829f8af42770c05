// Pairs the tensors of two modules by position, in the usual case that they have the same
// names in the same order. A shortcut past fastclone/_update/pairing.py, which pairs by name.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "ref.h"

namespace fastclone::python {

// The target's, then the source's.
using Sides = std::array<std::vector<Ref>, 2>;

struct Pairs {
  Sides parameters;
  Sides buffers;
  Sides marked_modules;
  // The pairs of modules whose target has non-persistent buffers.
  Sides caching_modules;
  // False if a tensor is a subclass, has an unusual attribute, or holds 16-bit floats.
  bool all_ordinary = true;
};

struct PairingRules {
  // The attributes that hold a module's parameters, buffers and submodules.
  std::array<PyObject*, 3> registries;
  // The one that names its non-persistent buffers.
  PyObject* non_persistent;
  std::vector<PyObject*> unusual_attributes;
  // Given a module's class: None if it cannot be paired this way, else whether to mark it.
  PyObject* judge;
};

std::optional<Pairs> pair_by_position(PyObject* target, PyObject* source,
                                      const PairingRules& rules);

}  // namespace fastclone::python
