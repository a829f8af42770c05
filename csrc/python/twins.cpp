#include "twins.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <set>

#include "bridge.h"

namespace fastclone::python {
namespace {

class TwinWalk {
 public:
  explicit TwinWalk(const TwinRules& rules) : rules_(rules) {}

  std::optional<Twins> run(PyObject* target, PyObject* source) {
    std::vector<Pair> stack{{Ref::borrow(target), Ref::borrow(source)}};
    while (!stack.empty()) {
      const Pair modules = std::move(stack.back());
      stack.pop_back();
      const size_t before = stack.size();
      if (is_first_visit(modules) && !enter(modules, stack)) return std::nullopt;
      std::reverse(stack.begin() + before, stack.end());
    }
    return std::move(twins_);
  }

 private:
  using Pair = std::array<Ref, 2>;

  // A target that only its parent and this walk refer to cannot start a cycle.
  bool is_first_visit(const Pair& modules) {
    return Py_REFCNT(modules[0].get()) <= 2 || seen_.emplace(modules[0], modules[1]).second;
  }

  // Nearly all of the time goes in waiting for memory, so each object is dealt with when met.
  bool enter(const Pair& modules, std::vector<Pair>& stack) {
    std::array<Pair, 3> registries;
    for (size_t side = 0; side < 2; ++side) {
      PyObject* module = modules[side];
      Ref& verdict = verdicts_[Py_TYPE(module)];
      if (!verdict) verdict = call(rules_.judge, reinterpret_cast<PyObject*>(Py_TYPE(module)));
      if (verdict.get() == Py_None) return false;
      if (verdict.get() == Py_True) twins_.marked_modules[side].push_back(modules[side]);
      const Ref attributes = Ref::steal(PyObject_GenericGetDict(module, nullptr));
      for (size_t kind = 0; kind < registries.size(); ++kind) {
        registries[kind][side] = lookup(attributes, rules_.registries[kind]);
      }
    }
    return pair_entries(registries[0], [&](Pair pair) { add(pair, twins_.parameters); }) &&
           pair_entries(registries[1], [&](Pair pair) { add(pair, twins_.buffers); }) &&
           pair_entries(registries[2], [&](Pair pair) { stack.push_back(std::move(pair)); });
  }

  void add(Pair& tensors, Sides& into) {
    for (size_t side = 0; side < 2; ++side) {
      twins_.all_ordinary &= is_ordinary(tensors[side]);
      into[side].push_back(std::move(tensors[side]));
    }
  }

  template <typename Take>
  static bool pair_entries(const Pair& registries, Take take) {
    PyObject *ours = registries[0], *theirs = registries[1];
    if (!ours || !theirs || !PyDict_Check(ours) || !PyDict_Check(theirs)) return false;
    if (PyDict_GET_SIZE(ours) != PyDict_GET_SIZE(theirs)) return false;
    if (PyDict_GET_SIZE(ours) == 0) return true;
    PyObject *name, *target, *other_name, *source;
    for (Py_ssize_t i = 0, j = 0;
         PyDict_Next(ours, &i, &name, &target) && PyDict_Next(theirs, &j, &other_name, &source);) {
      const bool same_name =
          name == other_name || (PyUnicode_CheckExact(name) && PyUnicode_CheckExact(other_name) &&
                                 PyUnicode_Compare(name, other_name) == 0);
      if (!same_name || (target == Py_None) != (source == Py_None)) return false;
      if (target != Py_None) take(Pair{Ref::borrow(target), Ref::borrow(source)});
    }
    return true;
  }

  bool is_ordinary(PyObject* object) const {
    if (!is_exact_tensor(object)) return false;
    const at::ScalarType type = unwrap(object).scalar_type();
    PyObject* attributes = existing_dict(object);
    const auto is_set = [&](PyObject* name) { return attributes && lookup(attributes, name); };
    const auto& unusual = rules_.unusual_attributes;
    return type != at::kHalf && type != at::kBFloat16 &&
           std::none_of(unusual.begin(), unusual.end(), is_set);
  }

  const TwinRules& rules_;
  Twins twins_;
  std::set<std::pair<const PyObject*, const PyObject*>> seen_;
  ska::flat_hash_map<const PyTypeObject*, Ref> verdicts_;
};

}  // namespace

std::optional<Twins> pair_twins(PyObject* target, PyObject* source, const TwinRules& rules) {
  return TwinWalk(rules).run(target, source);
}

}  // namespace fastclone::python
