#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <set>

#include "../prefetch.h"
#include "bridge.h"
#include "shortcuts.h"

namespace fastclone::python {
namespace {

constexpr size_t kGroup = 16;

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

// Since Python 3.11 an instance's dict is found through the words before it.
void prefetch_instance(PyObject* object) {
  prefetch(object, kCacheLine, -ptrdiff_t{kCacheLine / 2});
}

// Its first entries. They follow the hash table, which grows with the dict.
void prefetch_entries(PyObject* object) {
  if (!object || !PyDict_Check(object) || PyDict_GET_SIZE(object) == 0) return;
  const auto* dict = reinterpret_cast<PyDictObject*>(object);
  prefetch(dict->ma_keys, (PyDict_GET_SIZE(object) > 8 ? 5 : 2) * kCacheLine);
  if (dict->ma_values) prefetch(dict->ma_values, 2 * kCacheLine);
}

class PairingWalk {
 public:
  explicit PairingWalk(const PairingRules& rules) : rules_(rules) {}

  std::optional<Pairs> run(PyObject* target, PyObject* source) {
    meet({Ref::borrow(target), Ref::borrow(source)});
    while (!queue_.empty()) {
      if (!enter_group()) return std::nullopt;
    }
    pairs_.all_ordinary = are_ordinary(pairs_.parameters) && are_ordinary(pairs_.buffers);
    return std::move(pairs_);
  }

 private:
  using Pair = std::array<Ref, 2>;

  using Glimpse = std::array<Borrowed, 2>;

  struct Visit {
    Pair modules, attributes;
    std::array<Glimpse, 3> registries;
  };

  void meet(Pair modules) {
    // A target that only its parent and this walk refer to cannot start a cycle.
    if (has_only(2, modules[0]) || seen_.emplace(modules[0], modules[1]).second) {
      queue_.push_back(std::move(modules));
    }
  }

  // Nearly all of the time goes in waiting for memory, along the chain from a module to its
  // tensors. So a group of modules takes each link together, and their waits overlap. Counting a
  // reference would wait for the object, so it is borrowed until it has had time to arrive.
  bool enter_group() {
    c10::SmallVector<Visit, kGroup> group;
    for (; group.size() < kGroup && !queue_.empty(); queue_.pop_front()) {
      group.push_back({std::move(queue_.front()), {}, {}});
    }
    for (size_t next = 0; next < std::min(kGroup, queue_.size()); ++next) {
      for (PyObject* module : queue_[next]) prefetch_instance(module);
    }
    for (Visit& visit : group) {
      for (size_t side = 0; side < 2; ++side) {
        if (!admit(visit.modules[side], side)) return false;
        visit.attributes[side] = Ref::steal(PyObject_GenericGetDict(visit.modules[side], nullptr));
        prefetch_entries(visit.attributes[side]);
      }
    }
    for (Visit& visit : group) {
      for (size_t side = 0; side < 2; ++side) {
        for (size_t kind = 0; kind < visit.registries.size(); ++kind) {
          visit.registries[kind][side] = peek(visit.attributes[side], rules_.registries[kind]);
          prefetch(visit.registries[kind][side], kCacheLine / 2);
        }
      }
    }
    for (const Visit& visit : group) {
      for (const Glimpse& registries : visit.registries) {
        for (PyObject* registry : registries) prefetch_entries(registry);
      }
    }
    for (auto& found : found_) found.clear();
    for (const Visit& visit : group) {
      for (size_t kind = 0; kind < found_.size(); ++kind) {
        if (!pair_entries(visit.registries[kind], found_[kind])) return false;
      }
      PyObject* buffers = visit.registries[1][0];
      if (PyDict_GET_SIZE(buffers) > 0 && !note_caches(visit)) return false;
    }
    auto& [parameters, buffers, children] = found_;
    for (const Glimpse& pair : parameters) add(held(pair), pairs_.parameters);
    for (const Glimpse& pair : buffers) add(held(pair), pairs_.buffers);
    for (const Glimpse& pair : children) meet(held(pair));
    return true;
  }

  static Pair held(const Glimpse& pair) { return {Ref::borrow(pair[0]), Ref::borrow(pair[1])}; }

  bool note_caches(const Visit& visit) {
    const Ref names = lookup(visit.attributes[0], rules_.non_persistent);
    if (!names || !PyAnySet_Check(names.get())) return false;
    if (PySet_GET_SIZE(names.get()) > 0) add(visit.modules, pairs_.caching_modules);
    return true;
  }

  bool admit(const Ref& module, size_t side) {
    Ref& verdict = verdicts_[Py_TYPE(module.get())];
    if (!verdict) verdict = call(rules_.judge, reinterpret_cast<PyObject*>(Py_TYPE(module.get())));
    if (verdict.get() == Py_True) pairs_.marked_modules[side].push_back(module);
    return verdict.get() != Py_None;
  }

  static void add(Pair tensors, Sides& into) {
    for (size_t side = 0; side < 2; ++side) into[side].push_back(std::move(tensors[side]));
  }

  bool are_ordinary(const Sides& sides) const {
    for (const auto& side : sides) {
      for (size_t i = 0; i < side.size(); ++i) {
        const size_t near = i + 2 * kLookAhead, far = i + 4 * kLookAhead;
        if (far < side.size()) prefetch(side[far].get(), kCacheLine);
        if (near < side.size() && is_exact_tensor(side[near])) {
          prefetch(unwrap(side[near]).unsafeGetTensorImpl());
        }
        if (!is_ordinary(side[i])) return false;
      }
    }
    return true;
  }

  static bool pair_entries(const Glimpse& registries, std::vector<Glimpse>& found) {
    PyObject *ours = registries[0], *theirs = registries[1];
    if (!ours || !theirs || !PyDict_Check(ours) || !PyDict_Check(theirs)) return false;
    Py_ssize_t left = PyDict_GET_SIZE(ours);
    if (left != PyDict_GET_SIZE(theirs)) return false;
    for (Entry our(ours), their(theirs); left > 0; --left) {
      if (!our.next() || !their.next()) return false;
      PyObject *name = our.key, *target = our.value, *other_name = their.key, *source = their.value;
      const bool same_name =
          name == other_name || (PyUnicode_CheckExact(name) && PyUnicode_CheckExact(other_name) &&
                                 PyUnicode_Compare(name, other_name) == 0);
      if (!same_name || (target == Py_None) != (source == Py_None)) return false;
      if (target == Py_None) continue;
      found.push_back({our.value, their.value});
      for (PyObject* object : {target, source}) prefetch_instance(object);
    }
    return true;
  }

  bool is_ordinary(PyObject* object) const {
    if (!is_exact_tensor(object)) return false;
    const at::ScalarType type = unwrap(object).scalar_type();
    const Borrowed attributes = existing_dict(object);
    const auto is_set = [&](PyObject* name) { return attributes && lookup(attributes, name); };
    const auto& unusual = rules_.unusual_attributes;
    return type != at::kHalf && type != at::kBFloat16 &&
           std::none_of(unusual.begin(), unusual.end(), is_set);
  }

  const PairingRules& rules_;
  Pairs pairs_;
  std::deque<Pair> queue_;
  // By registry, what the group's modules have in it.
  std::array<std::vector<Glimpse>, 3> found_;
  std::set<std::pair<const PyObject*, const PyObject*>> seen_;
  ska::flat_hash_map<const PyTypeObject*, Ref> verdicts_;
};

}  // namespace

Ref pair_by_position(PyObject* target, PyObject* source, const PairingRules& rules) {
  std::optional<Pairs> found = PairingWalk(rules).run(target, source);
  if (!found) return Ref::borrow(Py_None);
  const auto both = [](Sides& sides) {
    return tuple_of(list_of(std::move(sides[0])), list_of(std::move(sides[1])));
  };
  return tuple_of(both(found->parameters), both(found->buffers), both(found->marked_modules),
                  both(found->caching_modules),
                  Ref::borrow(found->all_ordinary ? Py_True : Py_False));
}

}  // namespace fastclone::python
