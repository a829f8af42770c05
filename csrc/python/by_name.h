// Lists a tree of ordinary modules by name. A shortcut past fastclone/_update/state.py.
#pragma once

#include "by_position.h"

namespace fastclone::python {

struct Listing {
  // Dicts by path. `values` has the parameters and the buffers.
  Ref modules = Ref::steal(PyDict_New());
  Ref values = Ref::steal(PyDict_New());
  Ref parameters = Ref::steal(PyDict_New());
  Ref non_persistent = Ref::steal(PySet_New(nullptr));
  std::vector<Ref> marked_modules;
};

// Nothing if a module needs a closer look, or holds one that is above it.
std::optional<Listing> list_by_name(PyObject* root, const PairingRules& rules);

}  // namespace fastclone::python
