#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "collector.h"
#include "rules.h"
#include "shortcuts.h"

namespace fastclone::python {
namespace {

class PlaceLister {
 public:
  explicit PlaceLister(const PlaceRules& rules) : rules_(rules) {}

  // Lists the parts of the module at `place`. False if it is not an ordinary module.
  bool enter(PyObject* place) {
    PyObject* module = PyTuple_GET_ITEM(place, 1);
    const Ref attributes = Ref::steal(PyObject_GenericGetDict(module, nullptr));
    if (!PyDict_CheckExact(attributes.get()) || above_.size() == kDeepest) return false;
    const Ref hidden = hidden_names(module);
    const auto& [parameters, buffers, children] = rules_.registries;
    above_.push_back(module);
    const bool is_ordinary = add_all(place, lookup(attributes, parameters), nullptr) &&
                             add_all(place, lookup(attributes, buffers), nullptr) &&
                             add_all(place, lookup(attributes, children), nullptr, true) &&
                             add_all(place, attributes, hidden);
    above_.pop_back();
    return is_ordinary;
  }

  // The private names of the object's class, or None if it is not an ordinary module.
  Ref hidden_names(PyObject* object) {
    Ref& names = hidden_[Py_TYPE(object)];
    if (names) return names;
    const CollectorPause::Break in_python;
    return names = call(rules_.hidden_names, reinterpret_cast<PyObject*>(Py_TYPE(object)));
  }

  // The places that are fully listed, and the places that Python must still search.
  const Ref settled = Ref::steal(PyList_New(0)), open = Ref::steal(PyList_New(0));

 private:
  bool add_all(PyObject* holder, PyObject* table, PyObject* hidden, bool are_children = false) {
    if (!table || !PyDict_CheckExact(table)) return false;
    for (Entry entry(table); entry.next();) {
      PyObject *key = entry.key, *item = entry.value;
      if (!PyUnicode_CheckExact(key)) return false;
      if (is_scalar(item) && !has_wanted_ending(key)) continue;
      const Ref name = Ref::borrow(key), value = Ref::borrow(item);
      if (hidden && checked(PySet_Contains(rules_.fields, name))) continue;
      // Whether a private attribute is state or bookkeeping is for Python to say.
      const bool is_private = hidden && checked(PySet_Contains(hidden, name));
      if ((is_private && is_scalar(value)) || std::count(above_.begin(), above_.end(), item))
        continue;
      const Ref place = new_place(holder, name, value);
      const bool is_tree = are_children && hidden_names(value).get() != Py_None;
      const bool is_settled = !is_private && (is_tree || is_scalar(value) || is_bare(value));
      checked(PyList_Append(is_settled ? settled : open, place));
      if (is_tree && !enter(place)) return false;
    }
    return true;
  }

  bool is_bare(PyObject* value) const {
    if (reinterpret_cast<PyObject*>(Py_TYPE(value)) != rules_.parameter) return false;
    return !has_attributes(value);
  }

  bool has_wanted_ending(PyObject* name) const {
    PyObject** endings = PySequence_Fast_ITEMS(rules_.endings);
    return std::any_of(endings, endings + PyTuple_GET_SIZE(rules_.endings), [&](PyObject* ending) {
      return checked(PyUnicode_Tailmatch(name, ending, 0, PY_SSIZE_T_MAX, 1));
    });
  }

  Ref new_place(PyObject* holder, const Ref& name, const Ref& value) const {
    PyObject* above = PyTuple_GET_ITEM(holder, 0);
    const Ref path =
        PyUnicode_GET_LENGTH(above) == 0
            ? name
            : Ref::steal(PyUnicode_Concat(Ref::steal(PyUnicode_Concat(above, dot_)), name));
    const Ref arguments = tuple_of(tuple_of(path, value, name, Ref::borrow(holder)));
    return Ref::steal(PyTuple_Type.tp_new(Py_TYPE(holder), arguments, nullptr));
  }

  const PlaceRules& rules_;
  const Ref dot_ = Ref::steal(PyUnicode_FromString("."));
  std::vector<PyObject*> above_;
  ska::flat_hash_map<const PyTypeObject*, Ref> hidden_;
};

}  // namespace

Ref places_in_tree(PyObject* place, const PlaceRules& rules) {
  const CollectorPause pause;
  PlaceLister lister(rules);
  const bool is_ordinary =
      lister.hidden_names(PyTuple_GET_ITEM(place, 1)).get() != Py_None && lister.enter(place);
  return is_ordinary ? tuple_of(lister.settled, lister.open) : Ref::borrow(Py_None);
}

}  // namespace fastclone::python
