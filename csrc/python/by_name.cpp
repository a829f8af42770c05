#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "shortcuts.h"

namespace fastclone::python {
namespace {

struct Listing {
  // Dicts by path. `values` has the parameters and the buffers.
  Ref modules = Ref::steal(PyDict_New());
  Ref values = Ref::steal(PyDict_New());
  Ref parameters = Ref::steal(PyDict_New());
  Ref non_persistent = Ref::steal(PySet_New(nullptr));
  std::vector<Ref> marked_modules;
};

class Lister {
 public:
  explicit Lister(const PairingRules& rules) : rules_(rules) {}

  bool add(PyObject* module, PyObject* path) {
    if (above_.size() == kDeepest || std::count(above_.begin(), above_.end(), module)) return false;
    Ref& verdict = verdicts_[Py_TYPE(module)];
    if (!verdict) verdict = call(rules_.judge, reinterpret_cast<PyObject*>(Py_TYPE(module)));
    if (verdict.get() == Py_None) return false;
    if (verdict.get() == Py_True) found.marked_modules.push_back(Ref::borrow(module));
    checked(PyDict_SetItem(found.modules, path, module));

    const Ref attributes = Ref::steal(PyObject_GenericGetDict(module, nullptr));
    Ref prefix = above_.empty() ? Ref::borrow(path) : Ref();
    const auto each = [&](PyObject* field, auto take) {
      const Ref registry = lookup(attributes, field);
      if (!registry || !PyDict_CheckExact(registry.get())) return false;
      for (Entry entry(registry); entry.next();) {
        const Ref name = Ref::borrow(entry.key), held = Ref::borrow(entry.value);
        if (!PyUnicode_CheckExact(name.get())) return false;
        if (!prefix) prefix = Ref::steal(PyUnicode_Concat(path, dot_));
        if (!take(name, Ref::steal(PyUnicode_Concat(prefix, name)), held)) return false;
      }
      return true;
    };
    const auto add_parameter = [&](PyObject*, PyObject* name, PyObject* tensor) {
      return enter(found.values, name, tensor) && enter(found.parameters, name, tensor);
    };
    const auto add_buffer = [&](PyObject* key, PyObject* name, PyObject* tensor) {
      const Ref unsaved = lookup(attributes, rules_.non_persistent);
      if (!unsaved || !PyAnySet_Check(unsaved.get())) return false;
      if (checked(PySet_Contains(unsaved, key))) checked(PySet_Add(found.non_persistent, name));
      return enter(found.values, name, tensor);
    };
    const auto add_child = [&](PyObject*, PyObject* name, PyObject* child) {
      return child == Py_None || add(child, name);
    };
    above_.push_back(module);
    const auto& [parameters, buffers, children] = rules_.registries;
    const bool is_ordinary =
        each(parameters, add_parameter) && each(buffers, add_buffer) && each(children, add_child);
    above_.pop_back();
    return is_ordinary;
  }

  Listing found;

 private:
  static bool enter(PyObject* dict, PyObject* name, PyObject* tensor) {
    return tensor == Py_None || checked(PyDict_SetItem(dict, name, tensor)) == 0;
  }

  const PairingRules& rules_;
  const Ref dot_ = Ref::steal(PyUnicode_FromString("."));
  std::vector<PyObject*> above_;
  ska::flat_hash_map<const PyTypeObject*, Ref> verdicts_;
};

}  // namespace

Ref list_by_name(PyObject* root, const PairingRules& rules) {
  Lister lister(rules);
  if (!lister.add(root, Ref::steal(PyUnicode_FromString("")))) return Ref::borrow(Py_None);
  const auto& [modules, values, parameters, non_persistent, marked] = lister.found;
  return tuple_of(modules, values, parameters, non_persistent, list_of(marked));
}

}  // namespace fastclone::python
