#include "walker.h"

#include <algorithm>
#include <functional>

#include "bridge.h"
#include "nesting.h"

namespace fastclone::python {

// One entry from Python.
class Walker::Visit {
 public:
  explicit Visit(Walker& walker)
      : walker_(walker), nesting_(walker.weak_from_this(), walker.goes_deep_) {
    outer_floor_ = std::exchange(walker_.stack_floor_, Nesting::stack_floor());
    walker_.categories_.forget();
  }
  ~Visit() {
    walker_.memo_.forget_unshared();
    walker_.stack_floor_ = outer_floor_;
  }

 private:
  Walker& walker_;
  Nesting nesting_;
  CollectorPause pause_;
  // A hook may have handed the walk to another thread, whose stack lies elsewhere.
  uintptr_t outer_floor_;
};

Walker::Outside::Outside(Walker& walker) : walker_(walker) {
  ++walker.python_calls_;
  walker.memo_.secure();
  if (walker.unsurveyed_root_) walker.batch_the_rest();
}

Walker::Walker(std::shared_ptr<Rules> rules, Ref make_general, PyObject* memo, bool goes_deep)
    : rules_(std::move(rules)),
      categories_(*rules_),
      survey_(*rules_, /*raw=*/false),
      memo_(memo),
      make_general_(std::move(make_general)),
      goes_deep_(goes_deep) {}

bool Walker::declines(PyObject* root) {
  if (Nesting::count() == 0) return false;
  // In a chain of hooks, the entry point must call each from its own frame: see Step in
  // fastclone/_deepcopy.py. That is slower, so the first two are called from here.
  const bool continues_chain = Nesting::count() >= 2 && !is_exact_tensor(root) &&
                               _PyType_Lookup(Py_TYPE(root), deepcopy_name());
  return continues_chain || Nesting::stack_position() < Nesting::stack_floor();
}

std::shared_ptr<Walker> Walker::using_memo(PyObject* memo) {
  std::shared_ptr<Walker> outer = memo ? Nesting::innermost() : nullptr;
  // Under a mode that the hook has entered, the copies made ahead are not what it asks for.
  const bool fits = outer && outer->follows_protocol_ && outer->make_general_ &&
                    outer->memo_.dict() == memo && !are_operators_observed();
  return fits ? outer : nullptr;
}

void Walker::close() {
  general_ = {};
  make_general_ = {};
  tensors_.clear();
  offers_.clear();
}

Ref Walker::deepcopy(PyObject* root, std::optional<std::vector<Ref>> all_tensors) {
  follows_protocol_ = true;
  if (all_tensors) {
    batch_ahead(*std::move(all_tensors));
  } else if (memo_.dict()) {
    // The caller could look at it, even after an error.
    prepare(root);
  } else if (!are_operators_observed()) {
    unsurveyed_root_ = root;
  }
  Ref result = copy(root);
  unsurveyed_root_ = nullptr;
  tensors_.finish();
  return result;
}

void Walker::prepare(PyObject* root) {
  const auto is_copied = [&](PyObject* met) { return memo_.find(met).get(); };
  std::vector<Ref> tensors = survey_.scan(root, is_copied).tensors;
  // A further view of a storage that is copied already needs no bytes.
  std::erase_if(tensors, [&](const Ref& tensor) { return bool(copied_storage_of(tensor)); });
  batch_ahead(std::move(tensors));
}

void Walker::batch_the_rest() {
  PyObject* root = std::exchange(unsurveyed_root_, nullptr);
  if (categories_.of(root) == Category::kHooked) return tensors_.finish();
  // The way to the tensors that are left leads through objects that the memo already holds.
  Findings found = survey_.scan(root, [](PyObject*) { return false; });
  std::erase_if(found.tensors, [&](const Ref& tensor) { return memo_.find(tensor).get(); });
  batch_ahead(std::move(found.tensors));
  const auto is_hooked = [&](const Ref& stop) { return categories_.of(stop) == Category::kHooked; };
  std::erase_if(found.stops, std::not_fn(is_hooked));
  for (const auto& [source, copy] : copy_packed_among(found.stops, /*with_own_tensors=*/false)) {
    offer_one(source, copy);
  }
}

void Walker::batch_ahead(std::vector<Ref> tensors) {
  if (!tensors.empty() && !are_operators_observed()) tensors_.start_ahead(std::move(tensors));
  tensors_.finish();
}

void Walker::offer(PyObject* sources, PyObject* copies) {
  const Py_ssize_t count = std::min(PyList_GET_SIZE(sources), PyList_GET_SIZE(copies));
  offers_.reserve(offers_.size() + count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    offer_one(PyList_GET_ITEM(sources, i), PyList_GET_ITEM(copies, i));
  }
}

void Walker::offer_one(PyObject* source, PyObject* copy) {
  offers_[source] = {Ref::borrow(source), Ref::borrow(copy)};
}

Ref Walker::copy(PyObject* object) {
  const Visit entered(*this);
  return visit(object);
}

Ref Walker::hand_over(const char* method, PyObject* object) {
  PyObject* memo = memo_.publish();
  const Outside outside(*this);
  if (!make_general_) raise_runtime_error("this copy has already finished");
  if (!general_) general_ = call(make_general_, wrap(shared_from_this()).get(), memo);
  return call(Ref::steal(PyObject_GetAttrString(general_, method)), object);
}

inline Category Walker::category_of(PyObject* object) {
  // Classifying runs no copy hook, so the batch stays open. But finalizers and threads may run.
  return categories_.of(object, /*before_asking=*/[&] { memo_.secure(); });
}

Ref Walker::visit(PyObject* object, bool unshared) {
  // Before 3.14, the standard library lets the memo replace even an atom.
  const bool memo_has_atoms = PY_VERSION_HEX < 0x030E0000 && memo_.dict();
  if (!memo_has_atoms && is_scalar(object)) return Ref::borrow(object);
  const Category category = category_of(object);
  const bool is_atom = category == Category::kAtom;
  if (is_atom ? memo_has_atoms : !unshared || memo_.is_secured()) {
    if (Ref known = memo_.find(object)) return known;
  }
  if (is_atom || category == Category::kConstant) return Ref::borrow(object);
  if (Nesting::stack_position() < stack_floor_) return hand_over("copy_deep", object);

  const size_t calls_before = python_calls_;
  Ref copy = copy_known(object, category, unshared);
  if (!copy) {
    if (follows_protocol_ && !needs_general_path(category)) return copy_by_protocol(object);
    return hand_over("copy_unknown", object);
  }
  // A part's hook may have changed this entry, which then held only until now.
  if (python_calls_ != calls_before && copy.get() != object) memo_.confirm(object, copy);
  return copy;
}

// Null for what cannot be copied without asking it how.
inline Ref Walker::copy_known(PyObject* object, Category category, bool unshared) {
  switch (category) {
    case Category::kList:
      return copy_list(object, unshared);
    case Category::kTuple:
      return copy_tuple(object);
    case Category::kNamedTuple:
      return copy_named_tuple(object);
    case Category::kDict:
      return copy_dict(object, unshared);
    case Category::kOrderedDict:
      return copy_ordered_dict(object, unshared);
    case Category::kSet:
      return copy_set(object, unshared);
    case Category::kTensor:
    case Category::kParameter:
      return follows_protocol_ ? copy_tensor(object, category, unshared) : take_offer(object);
    case Category::kObject:
      return copy_object(object, unshared);
    case Category::kModule:
      return copy_module(object, unshared);
    default:
      const bool is_method = category == Category::kSpecial && PyMethod_Check(object);
      return follows_protocol_ && is_method ? copy_method(object) : take_offer(object);
  }
}

Ref Walker::take_offer(PyObject* object) {
  const auto found = offers_.find(object);
  if (found == offers_.end()) return {};
  Ref copy = found->second.second;
  if (copy.get() != object) memo_.remember(object, copy);
  return copy;
}

}  // namespace fastclone::python
