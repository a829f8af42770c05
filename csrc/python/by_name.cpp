#include <algorithm>

#include "shortcuts.h"

namespace fastclone::python {
namespace {

struct Listing {
  // Dicts by path. `values` has the parameters and the persistent buffers.
  Ref modules = Ref::steal(PyDict_New());
  Ref values = Ref::steal(PyDict_New());
  Ref parameters = Ref::steal(PyDict_New());
  // The paths of the modules that have non-persistent buffers, that save and that load.
  std::vector<Ref> caching, savers, loaders;
  std::vector<Ref> managers;
};

class Lister {
 public:
  Lister(const ModuleRules& rules, long roles) : rules_(rules), roles_(rules), wanted_(roles) {}

  bool add(PyObject* module, PyObject* path) {
    if (above_.size() == kDeepest || std::count(above_.begin(), above_.end(), module)) return false;
    const long class_role = roles_.of_class(module);
    if (class_role & kUnusual) return false;
    if (class_role & kManages) found.managers.push_back(Ref::borrow(module));
    checked(PyDict_SetItem(found.modules, path, module));

    const Ref attributes = Ref::steal(PyObject_GenericGetDict(module, nullptr));
    prefetch_parts(attributes);
    for (const Role role : {kSaves, kLoads}) {
      if (wanted_ & role && (class_role & role || roles_.instance_has(role, attributes)))
        (role == kSaves ? found.savers : found.loaders).push_back(Ref::borrow(path));
    }
    Ref prefix = PyUnicode_GET_LENGTH(path) == 0 ? Ref::borrow(path) : Ref();
    const auto each = [&](size_t kind, auto take) {
      const Ref registry = Ref::borrow(roles_.registry(kind, attributes));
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
      if (!checked(PySet_Contains(unsaved, key))) return enter(found.values, name, tensor);
      if (found.caching.empty() || found.caching.back().get() != path)
        found.caching.push_back(Ref::borrow(path));
      return true;
    };
    const auto add_child = [&](PyObject*, PyObject* name, PyObject* child) {
      return child == Py_None || add(child, name);
    };
    above_.push_back(module);
    const bool is_ordinary = each(0, add_parameter) && each(1, add_buffer) && each(2, add_child);
    above_.pop_back();
    return is_ordinary;
  }

  Listing found;

 private:
  // Prefetches all that will be read next at once, so that the waits for memory overlap.
  void prefetch_parts(PyObject* attributes) {
    prefetch_entries(attributes);
    for (const Role role : {kSaves, kLoads}) {
      for (size_t which = 0; which < 2 && wanted_ & role; ++which)
        prefetch(roles_.hook_table(role, which, attributes), kCacheLine / 2);
    }
    std::array<Borrowed, 3> registries;
    for (size_t kind = 0; kind < 3; ++kind)
      prefetch(registries[kind] = roles_.registry(kind, attributes), kCacheLine / 2);
    for (PyObject* registry : registries) prefetch_entries(registry);
    for (PyObject* registry : registries) {
      if (!registry || !PyDict_Check(registry)) continue;
      for (Entry entry(registry); entry.next();) prefetch_instance(entry.value);
    }
  }

  static bool enter(PyObject* dict, PyObject* name, PyObject* tensor) {
    return tensor == Py_None || checked(PyDict_SetItem(dict, name, tensor)) == 0;
  }

  const ModuleRules& rules_;
  Roles roles_;
  const long wanted_;
  const Ref dot_ = Ref::steal(PyUnicode_FromString("."));
  std::vector<PyObject*> above_;
};

}  // namespace

Ref list_by_name(PyObject* root, PyObject* path, const ModuleRules& rules, long roles) {
  Lister lister(rules, roles);
  if (!lister.add(root, path)) return Ref::borrow(Py_None);
  const auto& [modules, values, parameters, caching, savers, loaders, managers] = lister.found;
  return tuple_of(modules, values, parameters, list_of(caching), list_of(savers), list_of(loaders),
                  list_of(managers));
}

}  // namespace fastclone::python
