#include "rules.h"

#include <algorithm>
#include <iterator>

#include "collector.h"

namespace fastclone::python {
namespace {

constexpr const char* kCategoryNames[] = {"atom",        "constant",    "list",         "tuple",
                                          "dict",        "named tuple", "ordered dict", "set",
                                          "tensor",      "parameter",   "object",       "module",
                                          "transparent", "special",     "hooked",       "opaque"};
static_assert(std::size(kCategoryNames) == static_cast<size_t>(Category::kOpaque) + 1);

// Some classes are made for one module each, and their answers must not pile up.
constexpr size_t kMostAnswers = 4096;

// A dunder may be a hook, except the one that torch.jit.script leaves on each module it has seen.
bool is_ordinary_name(PyObject* name) {
  if (!PyUnicode_CheckExact(name)) return false;
  const Py_ssize_t length = PyUnicode_GET_LENGTH(name);
  return length <= 4 || PyUnicode_READ_CHAR(name, 1) != '_' ||
         PyUnicode_READ_CHAR(name, 0) != '_' || PyUnicode_READ_CHAR(name, length - 1) != '_' ||
         PyUnicode_CompareWithASCIIString(name, "__overloads__") == 0;
}

Ref field_of(PyObject* helpers, const char* name) {
  return Ref::steal(PyObject_GetAttrString(helpers, name));
}

}  // namespace

PythonHelpers::PythonHelpers(PyObject* helpers)
    : classify(field_of(helpers, "classify")),
      backfilled_fields(field_of(helpers, "backfilled_fields")),
      unusual_field(field_of(helpers, "unusual_field")),
      copyreg_table(field_of(helpers, "copyreg_table")),
      copy_table(field_of(helpers, "copy_table")),
      getattr(field_of(helpers, "getattr")),
      guard_hook(field_of(helpers, "guard_hook")),
      read_recipe(field_of(helpers, "read_recipe")),
      set_state(field_of(helpers, "set_state")),
      append(field_of(helpers, "append")),
      frame_copying(field_of(helpers, "frame_copying")) {}

Rules::Answer Rules::ask_python(PyTypeObject* type) const {
  const CollectorPause::Break in_python;
  PyObject* cls = reinterpret_cast<PyObject*>(type);
  const Ref name = call(python.classify, cls);
  for (size_t i = 0; i < std::size(kCategoryNames); ++i) {
    if (PyUnicode_Check(name.get()) &&
        PyUnicode_CompareWithASCIIString(name, kCategoryNames[i]) == 0) {
      const Category category = static_cast<Category>(i);
      if (category != Category::kModule) return {type, category};
      const Ref fields = call(python.backfilled_fields, cls);
      return {type, category,
              fields.get() == Py_None ? Ref() : Ref::steal(PySequence_Tuple(fields))};
    }
  }
  PyErr_Format(PyExc_ValueError, "%R is not a category", name.get());
  throw PythonError();
}

Rules::Answer* Rules::known(const PyTypeObject* type) {
  const auto found = answers_.find(type->tp_version_tag);
  return found != answers_.end() && found->second.type == type ? &found->second : nullptr;
}

std::optional<Category> Rules::known_category(const PyTypeObject* type) {
  const std::lock_guard lock(mutex_);
  const Answer* answer = known(type);
  return answer ? std::optional(answer->category) : std::nullopt;
}

void Rules::file(unsigned tag, Answer answer) {
  decltype(answers_) dropped;
  const std::lock_guard lock(mutex_);
  if (answers_.size() >= kMostAnswers) dropped.swap(answers_);
  std::swap(answers_[tag], answer);
}

Category Rules::category_of(PyTypeObject* type, c10::function_ref<void()> before_asking) {
  PyObject* cls = reinterpret_cast<PyObject*>(type);
  // Looking it up in a table would run its metaclass's code.
  if (Py_TYPE(cls)->tp_hash != PyType_Type.tp_hash) return Category::kOpaque;
  // A class gets its version tag at its first attribute lookup.
  if (type->tp_version_tag == 0) _PyType_Lookup(type, deepcopy_name());
  Category category;
  if (const std::optional<Category> remembered = known_category(type)) {
    category = *remembered;
  } else {
    const unsigned tag = type->tp_version_tag;
    before_asking();
    Answer fresh = ask_python(type);
    category = fresh.category;
    if (tag != 0) file(tag, std::move(fresh));
  }
  if (category <= Category::kDict || type == &PyMethod_Type) return category;
  if (lookup(python.copy_table, cls)) return Category::kOpaque;
  if (!lookup(python.copyreg_table, cls)) return category;
  return needs_general_path(category) ? Category::kOpaque : Category::kHooked;
}

bool Rules::has_no_own_hooks(PyObject* attributes) {
  if (!attributes) return true;
  if (!PyDict_CheckExact(attributes)) return false;
  for (Entry entry(attributes); entry.next();) {
    if (!is_ordinary_name(entry.key)) return false;
  }
  return true;
}

Fields Rules::judge_module(PyTypeObject* type, std::span<const Field> fields) {
  std::vector<Ref> dropped;
  const std::lock_guard lock(mutex_);
  Answer* answer = known(type);
  if (!answer) return judge_names(fields, nullptr);
  std::vector<Ref>& names = answer->last_names;
  const auto is_same = [](const Field& field, const Ref& name) { return field.name == name.get(); };
  if (answer->last_verdict &&
      std::equal(fields.begin(), fields.end(), names.begin(), names.end(), is_same)) {
    return *answer->last_verdict;
  }
  const Fields verdict = judge_names(fields, answer->backfilled_fields);
  // Only strings are kept: releasing another name could run its code.
  if (verdict == Fields::kUnusual) return verdict;
  dropped.reserve(fields.size());
  dropped.swap(names);
  for (const Field& field : fields) names.push_back(Ref::borrow(field.name));
  answer->last_verdict = verdict;
  return verdict;
}

Fields Rules::judge_names(std::span<const Field> fields, PyObject* backfilled_fields) const {
  const auto is_ordinary = [](const Field& field) { return is_ordinary_name(field.name); };
  const auto has = [&](PyObject* name) {
    const auto is_named = [&](const Field& field) { return field.name == name; };
    const auto is_equal = [&](const Field& field) {
      return PyUnicode_GET_LENGTH(field.name) == PyUnicode_GET_LENGTH(name) &&
             PyUnicode_Compare(field.name, name) == 0;
    };
    return std::any_of(fields.begin(), fields.end(), is_named) ||
           std::any_of(fields.begin(), fields.end(), is_equal);
  };
  if (!std::all_of(fields.begin(), fields.end(), is_ordinary) || has(python.unusual_field)) {
    return Fields::kUnusual;
  }
  if (!backfilled_fields) return Fields::kForSetState;
  PyObject** needed = PySequence_Fast_ITEMS(backfilled_fields);
  return std::all_of(needed, needed + PyTuple_GET_SIZE(backfilled_fields), has)
             ? Fields::kTakenAsTheyAre
             : Fields::kForSetState;
}

}  // namespace fastclone::python
