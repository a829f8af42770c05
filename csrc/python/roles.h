// What part a module takes in saving and loading, as fastclone/_write/roles.py defines it.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <array>
#include <span>

#include "reading.h"

namespace fastclone::python {

// The flags of `Role` in roles.py.
enum Role : long { kSaves = 1, kLoads = 2, kManages = 4, kUnusual = 8 };

inline std::span<PyObject*> items_in(PyObject* tuple, Py_ssize_t least = 0) {
  if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) < least) raise_runtime_error("bad rules");
  return {PySequence_Fast_ITEMS(tuple), static_cast<size_t>(PyTuple_GET_SIZE(tuple))};
}

// The fields of a `NativeRules` from roles.py. They are borrowed, so that tuple must outlive this.
struct ModuleRules {
  explicit ModuleRules(PyObject* tuple) : ModuleRules(items_in(tuple, 7)) {}
  explicit ModuleRules(std::span<PyObject*> fields)
      : role_of_class(fields[0]),
        is_inert_hook(fields[1]),
        registries(items_in(fields[2], 3)),
        non_persistent(fields[3]),
        saving(items_in(fields[4], 3)),
        loading(items_in(fields[5], 3)),
        refused_attributes(items_in(fields[6])) {}

  // For saving or for loading: two tables of hooks, then the methods that an instance may replace.
  std::span<PyObject*> attributes_for(Role role) const { return role == kSaves ? saving : loading; }

  PyObject *role_of_class, *is_inert_hook;
  std::span<PyObject*> registries;
  PyObject* non_persistent;
  std::span<PyObject*> saving, loading, refused_attributes;
};

// Remembers Python's answers for the length of one walk. Its methods may run Python code.
class Roles {
 public:
  explicit Roles(const ModuleRules& rules) : rules_(rules) {
    for (PyObject* name : rules.registries) registries_.emplace_back(name);
    for (const Role role : {kSaves, kLoads}) {
      for (PyObject* name : rules.attributes_for(role).first(2)) hook_tables_.emplace_back(name);
    }
  }

  // These two find a field among a module's attributes, and run no Python code.
  Borrowed registry(size_t kind, PyObject* attributes) { return registries_[kind].in(attributes); }
  Borrowed hook_table(Role role, size_t which, PyObject* attributes) {
    return hook_tables_[2 * (role == kLoads) + which].in(attributes);
  }

  long of_class(PyObject* module) {
    auto* cls = reinterpret_cast<PyObject*>(Py_TYPE(module));
    if (const auto known = classes_.find(cls); known != classes_.end()) return known->second;
    const long role = PyLong_AsLong(call(rules_.role_of_class, cls));
    if (role < 0) raise_runtime_error("bad role");
    return classes_[cls] = role;
  }

  // Whether a module with these attributes has hooks or methods of its own for the role.
  bool instance_has(Role role, PyObject* attributes) {
    for (size_t which = 0; which < 2; ++which) {
      const Ref table = Ref::borrow(hook_table(role, which, attributes));
      if (!table || !PyDict_Check(table.get()) || PyDict_GET_SIZE(table.get()) == 0) continue;
      for (Entry entry(table); entry.next();) {
        if (!is_inert(Ref::borrow(entry.value))) return true;
      }
    }
    return replaces_a_method(role, attributes);
  }

  bool replaces_a_method(Role role, PyObject* attributes) const {
    for (PyObject* name : rules_.attributes_for(role).subspan(2)) {
      if (lookup(attributes, name)) return true;
    }
    return false;
  }

 private:
  // FSDP2 gives each module closures of its own, so the answer is remembered by their code.
  bool is_inert(const Ref& hook) {
    static Interned wrapped("hook");
    const Borrowed attributes = PyFunction_Check(hook.get()) ? Borrowed() : existing_dict(hook);
    const Ref inner = attributes ? lookup(attributes, wrapped.get()) : hook;
    const bool is_function = inner && PyFunction_Check(inner.get());
    const Ref code = Ref::borrow(is_function ? PyFunction_GET_CODE(inner.get()) : nullptr);
    if (const auto known = hooks_.find(code); known != hooks_.end()) return known->second;
    const bool answer = call(rules_.is_inert_hook, hook.get()).get() == Py_True;
    if (code) hooks_[code] = answer;
    return answer;
  }

  const ModuleRules& rules_;
  std::vector<UsualPlace> registries_, hook_tables_;
  ska::flat_hash_map<const PyObject*, long> classes_;
  ska::flat_hash_map<const PyObject*, bool> hooks_;
};

}  // namespace fastclone::python
