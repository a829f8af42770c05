#include <algorithm>
#include <deque>
#include <set>

#include "../cpu/prefetch.h"
#include "bridge.h"
#include "shortcuts.h"

namespace fastclone::python {
namespace {

constexpr size_t kGroup = 16;

// The target's object, then the source's.
using Pair = std::array<Ref, 2>;
using BorrowedPair = std::array<Borrowed, 2>;

struct Sides {
  void add(Pair pair) {
    for (size_t side = 0; side < 2; ++side) lists[side].push_back(std::move(pair[side]));
  }
  Ref release() { return tuple_of(list_of(std::move(lists[0])), list_of(std::move(lists[1]))); }

  std::array<std::vector<Ref>, 2> lists;
};

bool is_same_name(PyObject* a, PyObject* b) {
  return a == b ||
         (PyUnicode_CheckExact(a) && PyUnicode_CheckExact(b) && PyUnicode_Compare(a, b) == 0);
}

// Whether `a` and `b` are one object, or equal numbers, strings or tuples of those. It runs no
// Python code.
bool is_same_value(PyObject* a, PyObject* b, bool is_item = false) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyTuple_CheckExact(a) && !is_item) {
    const auto ours = items_in(a), theirs = items_in(b);
    return std::equal(ours.begin(), ours.end(), theirs.begin(), theirs.end(),
                      [](PyObject* x, PyObject* y) { return is_same_value(x, y, true); });
  }
  const bool is_scalar = PyLong_CheckExact(a) || PyFloat_CheckExact(a) || PyUnicode_CheckExact(a);
  return is_scalar && checked(PyObject_RichCompareBool(a, b, Py_EQ));
}

class PairingWalk {
 public:
  PairingWalk(const ModuleRules& rules, std::array<long, 2> roles, PyObject* ignored)
      : rules_(rules), roles_(rules), wanted_(roles), ignored_(ignored) {}

  Ref run(PyObject* target, PyObject* source) {
    meet({Ref::borrow(target), Ref::borrow(source)}, 0, Ref());
    while (!queue_.empty()) enter_group();
    Sides parameters, buffers;
    const Ref others = Ref::steal(PyList_New(0));
    list_depth_first(parameters, buffers, others);
    if (ignored_) compare(parameters), compare(buffers);
    return tuple_of(parameters.release(), buffers.release(), others, caching_.release(),
                    managers_.release(), Ref::borrow(are_ordinary_ ? Py_True : Py_False),
                    modules_.release(), differing_.release(), list_of(std::move(with_gradients_)));
  }

 private:
  enum Registry { kParameters, kBuffers, kChildren };

  // A pair of modules. Nodes are numbered breadth first, so a node's parts follow the previous
  // node's.
  struct Node {
    size_t parent;
    Ref name;
    // Where the node's parameters and buffers end in `tensors_`, and its children in `nodes_`.
    std::array<size_t, 3> ends = {};
    // The two modules, if Python must pair them.
    Pair left = {};
  };

  struct Visit {
    Pair modules, attributes = {};
    std::array<BorrowedPair, 3> registries = {};
    // On each side, two tables of hooks for saving and two for loading.
    std::array<std::array<Borrowed, 4>, 2> hooks = {};
    bool is_for_python = false;
    // Where the two modules' parts end in `found_`.
    std::array<size_t, 3> ends = {};
  };

  struct Part {
    BorrowedPair objects;
    Borrowed name;
  };

  void meet(Pair modules, size_t parent, Ref name) {
    // A target that only its parent and this walk refer to cannot start a cycle.
    if (has_only(2, modules[0]) || seen_.emplace(modules[0], modules[1]).second) {
      queue_.push_back(std::move(modules));
      nodes_.push_back({parent, std::move(name)});
    }
  }

  // Nearly all of the time goes in waiting for memory, along the chain of pointers from a module to
  // its tensors. So a group of modules follows each pointer together, and their waits overlap.
  // Taking a reference would wait for the object, so objects are borrowed until they have had time
  // to arrive.
  void enter_group() {
    c10::SmallVector<Visit, kGroup> group;
    for (; group.size() < kGroup && !queue_.empty(); queue_.pop_front()) {
      group.push_back({std::move(queue_.front())});
    }
    for (size_t next = 0; next < std::min(kGroup, queue_.size()); ++next) {
      for (PyObject* module : queue_[next]) prefetch_instance(module);
    }
    for (const Visit& visit : group) {
      for (PyObject* module : visit.modules) prefetch(existing_dict(module), kCacheLine / 2);
    }
    for (Visit& visit : group) check_classes(visit);
    for (Visit& visit : group) borrow_tables(visit);
    for (const Visit& visit : group) {
      for (const BorrowedPair& registries : visit.registries) {
        for (PyObject* registry : registries) prefetch_entries(registry);
      }
    }
    if (std::any_of(group.begin(), group.end(), has_hooks)) {
      for (Visit& visit : group) visit.is_for_python = visit.is_for_python || has_own_role(visit);
      // Python code may have run, so what was borrowed is stale.
      for (Visit& visit : group) borrow_tables(visit);
    }
    for (auto& found : found_) found.clear();
    for (Visit& visit : group) pair_registries(visit);
    std::array<size_t, 3> next = {};
    for (Visit& visit : group) take(visit, next);
  }

  void check_classes(Visit& visit) {
    for (size_t side = 0; side < 2; ++side) {
      const long role = roles_.of_class(visit.modules[side]);
      if (role & kManages) managers_.lists[side].push_back(visit.modules[side]);
      visit.is_for_python |= (role & (wanted_[side] | kUnusual)) != 0;
    }
    visit.is_for_python |=
        ignored_ && Py_TYPE(visit.modules[0].get()) != Py_TYPE(visit.modules[1].get());
    for (size_t side = 0; side < 2 && !visit.is_for_python; ++side) {
      visit.attributes[side] = Ref::steal(PyObject_GenericGetDict(visit.modules[side], nullptr));
      prefetch_entries(visit.attributes[side]);
    }
  }

  void borrow_tables(Visit& visit) {
    visit.registries = {}, visit.hooks = {};
    for (size_t side = 0; side < 2 && !visit.is_for_python; ++side) {
      PyObject* attributes = visit.attributes[side];
      for (size_t kind = 0; kind < visit.registries.size(); ++kind) {
        visit.registries[kind][side] = roles_.registry(kind, attributes);
        prefetch(visit.registries[kind][side], kCacheLine / 2);
      }
      for (const Role role : {kSaves, kLoads}) {
        if (!(wanted_[side] & role)) continue;
        for (size_t n = 0; n < 2; ++n) {
          Borrowed& table = visit.hooks[side][2 * (role == kLoads) + n];
          table = roles_.hook_table(role, n, attributes);
          prefetch(table, 0, offsetof(PyDictObject, ma_used));
        }
        visit.is_for_python |= roles_.replaces_a_method(role, attributes);
      }
    }
  }

  static bool has_hooks(const Visit& visit) {
    for (const auto& tables : visit.hooks) {
      for (PyObject* table : tables) {
        if (table && PyDict_Check(table) && PyDict_GET_SIZE(table) > 0) return true;
      }
    }
    return false;
  }

  bool has_own_role(const Visit& visit) {
    for (size_t side = 0; side < 2; ++side) {
      for (const Role role : {kSaves, kLoads}) {
        if (wanted_[side] & role && roles_.instance_has(role, visit.attributes[side])) return true;
      }
    }
    return false;
  }

  void pair_registries(Visit& visit) {
    for (size_t kind = 0; kind < found_.size(); ++kind) visit.ends[kind] = found_[kind].size();
    BorrowedPair unsaved = {};
    visit.is_for_python = visit.is_for_python || !find_unsaved(visit, unsaved) ||
                          !pair_entries(visit.registries[kParameters], {}, found_[kParameters]) ||
                          !pair_entries(visit.registries[kBuffers], unsaved, found_[kBuffers]) ||
                          !pair_entries(visit.registries[kChildren], {}, found_[kChildren]);
    for (size_t kind = 0; kind < found_.size(); ++kind) {
      if (visit.is_for_python) found_[kind].resize(visit.ends[kind]);
      visit.ends[kind] = found_[kind].size();
    }
    if (visit.is_for_python) return;
    if (unsaved[0] || unsaved[1]) caching_.add(visit.modules);
    if (ignored_) {
      modules_.add(visit.modules);
      if (!are_alike(visit.attributes[0], visit.attributes[1])) differing_.add(visit.modules);
    }
  }

  // On each side, the names of the non-persistent buffers, if there are any.
  bool find_unsaved(const Visit& visit, BorrowedPair& unsaved) const {
    for (size_t side = 0; side < 2; ++side) {
      PyObject* buffers = visit.registries[kBuffers][side];
      if (!buffers || !PyDict_Check(buffers)) return false;
      if (PyDict_GET_SIZE(buffers) == 0) continue;
      const Borrowed names = peek(visit.attributes[side], rules_.non_persistent);
      PyObject* set = names;
      if (!set || !PyAnySet_Check(set)) return false;
      if (PySet_GET_SIZE(set) > 0) unsaved[side] = names;
    }
    return true;
  }

  static bool pair_entries(const BorrowedPair& registries, const BorrowedPair& passed_over,
                           std::vector<Part>& found) {
    PyObject *ours = registries[0], *theirs = registries[1];
    if (!ours || !theirs || !PyDict_Check(ours) || !PyDict_Check(theirs)) return false;
    if (PyDict_GET_SIZE(ours) == 0 && PyDict_GET_SIZE(theirs) == 0) return true;
    const auto advance = [](Entry& entry, PyObject* names) {
      while (entry.next()) {
        PyObject* name = entry.key;
        if (!names || !PyUnicode_CheckExact(name) || !checked(PySet_Contains(names, name)))
          return true;
      }
      return false;
    };
    for (Entry our(ours), their(theirs);;) {
      const bool has_ours = advance(our, passed_over[0]);
      if (has_ours != advance(their, passed_over[1])) return false;
      if (!has_ours) return true;
      PyObject *target = our.value, *source = their.value;
      if (!is_same_name(our.key, their.key) || (target == Py_None) != (source == Py_None))
        return false;
      if (target == Py_None) continue;
      found.push_back({{our.value, their.value}, our.key});
      for (PyObject* object : {target, source}) prefetch_instance(object);
    }
  }

  void take(Visit& visit, std::array<size_t, 3>& next) {
    const size_t index = entered_++;
    for (size_t kind = 0; kind < found_.size(); ++kind) {
      for (; next[kind] < visit.ends[kind]; ++next[kind]) {
        const Part& part = found_[kind][next[kind]];
        Pair held{Ref::borrow(part.objects[0]), Ref::borrow(part.objects[1])};
        if (kind == kChildren) {
          meet(std::move(held), index, Ref::borrow(part.name));
        } else {
          are_ordinary_ = are_ordinary_ && is_ordinary(held[0]) && is_ordinary(held[1]);
          tensors_[kind].push_back(std::move(held));
        }
      }
    }
    nodes_[index].ends = {tensors_[kParameters].size(), tensors_[kBuffers].size(), nodes_.size()};
    if (visit.is_for_python) nodes_[index].left = std::move(visit.modules);
  }

  // Whether two dicts of attributes are the same, but for the ignored ones.
  bool are_alike(PyObject* ours, PyObject* theirs) {
    const auto size = [](PyObject* dict) { return dict ? PyDict_GET_SIZE(dict) : 0; };
    if (size(ours) != size(theirs) || size(ours) == 0) return size(ours) == size(theirs);
    Entry our(ours), their(theirs);
    for (size_t position = 0; our.next() && their.next(); ++position) {
      PyObject* name = our.key;
      if (!is_same_name(name, their.key)) return false;
      // Modules have their fields in one order, so remembering by position spares most set lookups.
      PyObject*& last_ignored = last_ignored_[position % last_ignored_.size()];
      if (name == last_ignored || static_cast<PyObject*>(our.value) == their.value) continue;
      if (PyUnicode_CheckExact(name) && checked(PySet_Contains(ignored_, name))) {
        last_ignored = name;
      } else if (!is_same_value(our.value, their.value)) {
        return false;
      }
    }
    return true;
  }

  // Lists the tensors in a state dict's order, so that a module and its state dict give each tensor
  // the same noise for stochastic rounding.
  void list_depth_first(Sides& parameters, Sides& buffers, PyObject* others) {
    for (auto& list : parameters.lists) list.reserve(tensors_[kParameters].size());
    for (std::vector<size_t> stack{0}; !stack.empty();) {
      const size_t index = stack.back();
      stack.pop_back();
      const Node& node = nodes_[index];
      const auto starts = index ? nodes_[index - 1].ends : std::array<size_t, 3>{0, 0, 1};
      for (const Registry kind : {kParameters, kBuffers}) {
        for (size_t at = starts[kind]; at < node.ends[kind]; ++at) {
          (kind == kParameters ? parameters : buffers).add(std::move(tensors_[kind][at]));
        }
      }
      for (size_t end = node.ends[kChildren]; end > starts[kChildren];) stack.push_back(--end);
      if (node.left[0])
        checked(PyList_Append(others, tuple_of(names_to(index), node.left[0], node.left[1])));
    }
  }

  Ref names_to(size_t index) const {
    std::vector<Ref> names;
    for (; index > 0; index = nodes_[index].parent) names.push_back(nodes_[index].name);
    std::reverse(names.begin(), names.end());
    return list_of(std::move(names));
  }

  // For a restore, notes the tensors whose gradients or attributes may differ.
  void compare(const Sides& sides) {
    const size_t count = sides.lists[0].size();
    for (size_t i = 0; i < count; ++i) {
      const size_t near = i + 2 * kLookAhead, far = i + 4 * kLookAhead;
      for (const auto& side : sides.lists) {
        if (far < count) prefetch(side[far].get(), kCacheLine);
        if (near < count && is_exact_tensor(side[near]))
          prefetch(unwrap(side[near]).unsafeGetTensorImpl());
        if (i + kLookAhead < count && is_exact_tensor(side[i + kLookAhead]))
          prefetch(unwrap(side[i + kLookAhead]).unsafeGetTensorImpl()->autograd_meta(), kCacheLine);
      }
      const Ref &target = sides.lists[0][i], &source = sides.lists[1][i];
      if (target.get() == source.get()) continue;
      const bool is_pair_ordinary = is_ordinary(target) && is_ordinary(source);
      if (!is_pair_ordinary || has_gradient(source) || !unwrap(target).is_leaf() ||
          !are_alike(existing_dict(target), existing_dict(source))) {
        differing_.add({target, source});
      } else if (has_gradient(target)) {
        with_gradients_.push_back(target);
      }
    }
  }

  static bool has_gradient(PyObject* tensor) {
    return unwrap(tensor).unsafeGetTensorImpl()->grad().defined();
  }

  bool is_ordinary(PyObject* object) const {
    if (!is_exact_tensor(object)) return false;
    const Borrowed attributes = existing_dict(object);
    const auto is_set = [&](PyObject* name) { return attributes && lookup(attributes, name); };
    return std::none_of(rules_.refused_attributes.begin(), rules_.refused_attributes.end(), is_set);
  }

  const ModuleRules& rules_;
  Roles roles_;
  // On each side, the roles for which a module is left to Python.
  const std::array<long, 2> wanted_;
  // For a restore, the set of the attributes that need not be alike. Otherwise null.
  PyObject* ignored_;
  std::array<PyObject*, 32> last_ignored_ = {};

  std::deque<Pair> queue_;
  std::vector<Node> nodes_;
  size_t entered_ = 0;
  // By registry, what the group's modules have in it.
  std::array<std::vector<Part>, 3> found_;
  std::set<std::pair<const PyObject*, const PyObject*>> seen_;

  std::array<std::vector<Pair>, 2> tensors_;
  // Whether all tensors so far are exact, and have no refused attribute.
  bool are_ordinary_ = true;
  Sides caching_, managers_, modules_, differing_;
  std::vector<Ref> with_gradients_;
};

}  // namespace

Ref pair_by_position(PyObject* target, PyObject* source, const ModuleRules& rules,
                     std::array<long, 2> roles, PyObject* ignored) {
  if (ignored && !PyAnySet_Check(ignored)) raise_runtime_error("bad rules");
  return PairingWalk(rules, roles, ignored).run(target, source);
}

}  // namespace fastclone::python
