#include "survey.h"

#include <c10/util/SmallVector.h>
#include <structmember.h>

#include <algorithm>

namespace fastclone::python {

class Survey::Scan {
 public:
  Scan(Survey& survey, IsCopied is_copied, bool list_objects)
      : survey_(survey),
        categories_(survey.rules_),
        is_copied_(is_copied),
        list_objects_(list_objects) {}

  Findings run(PyObject* root, AtStop at_stop) {
    meet(root);
    while (!stack_.empty()) {
      const auto [object, category] = std::move(stack_.back());
      stack_.pop_back();
      const size_t before = stack_.size();
      // The root is a list that was made for this scan.
      if (survey_.holder_ && object.get() != root) survey_.holder_ = object;
      const size_t stops = found_.stops.size();
      enter(object, category);
      if (at_stop && found_.stops.size() > stops) at_stop(object), categories_.forget();
      std::reverse(stack_.begin() + before, stack_.end());
    }
    return std::move(found_);
  }

 private:
  void note_part(const PyObject* part) {
    if (!survey_.holder_) return;
    survey_.links_.emplace_back(reinterpret_cast<uintptr_t>(part),
                                reinterpret_cast<uintptr_t>(survey_.holder_));
  }

  static bool is_empty(PyObject* object, Category category) {
    switch (category) {
      case Category::kDict:
        return PyDict_GET_SIZE(object) == 0;
      case Category::kOrderedDict:
        return PyDict_GET_SIZE(object) == 0 && !existing_dict(object);
      case Category::kSet:
        return PySet_GET_SIZE(object) == 0;
      case Category::kList:
      case Category::kTuple:
        return Py_SIZE(object) == 0;
      default:
        return false;
    }
  }

  // An object with one owner needs no such check: every cycle is entered at a member that has two.
  bool is_first_visit(PyObject* object) {
    if (survey_.seen_.empty()) {
      survey_.seen_.reserve(kSmallModel);
      survey_.kept_.reserve(kSmallModel);
    }
    if (!survey_.seen_.insert(object).second) return false;
    survey_.kept_.push_back(Ref::borrow(object));
    return true;
  }

  void meet(PyObject* part) {
    if (is_scalar(part)) return;
    const bool has_one_owner = has_only(1, part);
    Ref object = Ref::borrow(part);
    const Category category = categories_.of(object);
    if (category == Category::kAtom || category == Category::kConstant) return;
    if (list_objects_) found_.objects.push_back(object);
    note_part(object);
    if (is_empty(object, category)) return;
    const bool is_tensor = category == Category::kTensor || category == Category::kParameter;
    if ((is_tensor || !has_one_owner) && !is_first_visit(object)) return;
    if (is_copied_(object)) return;
    stack_.emplace_back(std::move(object), category);
  }

  void meet_items(PyObject* dict) {
    for (Entry entry(dict); entry.next();) {
      const Ref later_key = is_scalar(entry.key) ? Ref() : Ref::borrow(entry.key);
      meet(entry.value);
      if (later_key) meet(later_key);
    }
  }

  void meet_slots(PyObject* object) {
    for (PyTypeObject* type = Py_TYPE(object); type; type = type->tp_base) {
      if (!PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE)) continue;
      for (PyMemberDef* slot = type->tp_members; slot && slot->name; ++slot) {
        if (slot->type != T_OBJECT_EX) continue;
        PyObject* value = PyMember_GetOne(reinterpret_cast<const char*>(object), slot);
        value ? meet(Ref::steal(value)) : PyErr_Clear();
      }
    }
  }

  void enter_attributes(const Ref& object, PyObject* attributes, bool usual) {
    if (!usual) return found_.stops.push_back(object);
    if (!attributes) return;
    note_part(attributes);
    if (!has_only(1, attributes) && !is_first_visit(attributes)) return;
    if (survey_.holder_) survey_.holder_ = attributes;
    if (list_objects_) found_.objects.push_back(Ref::borrow(attributes));
    meet_items(Ref::borrow(attributes));
  }

  void enter(const Ref& object, Category category) {
    switch (category) {
      case Category::kList:
      case Category::kTuple:
      case Category::kNamedTuple:
        for (Py_ssize_t i = 0; const Borrowed item = item_at(object, i); ++i) meet(item);
        return;
      case Category::kSet:
        return meet(Ref::steal(PySequence_List(object)));
      case Category::kDict:
        return meet_items(object);
      case Category::kTensor:
      case Category::kParameter:
        found_.tensors.push_back(object);
        // deepcopy drops a Parameter's attributes.
        if (const Borrowed attributes = existing_dict(object)) {
          if (category == Category::kTensor || survey_.raw_) meet(attributes);
        }
        return;
      case Category::kTransparent:
      case Category::kSpecial:
        if (survey_.raw_) return found_.stops.push_back(object);
        if (PyMethod_Check(object.get())) return meet(PyMethod_GET_SELF(object.get()));
        if (category == Category::kSpecial) meet_slots(object);
        [[fallthrough]];
      case Category::kOrderedDict:
      case Category::kObject:
      case Category::kModule: {
        const Borrowed attributes = existing_dict(object);
        const bool usual = Rules::has_no_own_hooks(attributes);
        enter_attributes(object, attributes, usual);
        if (usual && PyDict_Check(object.get())) meet_items(object);
        return;
      }
      default:
        return found_.stops.push_back(object);
    }
  }

  Survey& survey_;
  RecentCategories categories_;
  IsCopied is_copied_;
  bool list_objects_;
  c10::SmallVector<std::pair<Ref, Category>, kSmallModel> stack_;
  Findings found_;
};

Findings Survey::scan(PyObject* root, IsCopied is_copied, bool list_objects, AtStop at_stop) {
  return Scan(*this, is_copied, list_objects).run(root, at_stop);
}

std::vector<uintptr_t> Survey::leading_to(std::vector<uintptr_t> objects) {
  std::sort(links_.begin(), links_.end());
  ska::flat_hash_set<uintptr_t> known(objects.begin(), objects.end());
  for (size_t next = 0; next < objects.size(); ++next) {
    const uintptr_t part = objects[next];
    auto link = std::lower_bound(links_.begin(), links_.end(), std::pair(part, uintptr_t{0}));
    for (; link != links_.end() && link->first == part; ++link) {
      if (known.insert(link->second).second) objects.push_back(link->second);
    }
  }
  return objects;
}

}  // namespace fastclone::python
