// How each class is copied. Python decides; this remembers the answers.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "reading.h"

namespace fastclone::python {

// Tables start with room for this many objects, since growing one is slower than filling it.
constexpr size_t kSmallModel = 16;

// Described in fastclone/_protocol/categories.py. Up to kDict, entries in the tables of `copy` and
// `copyreg` are not consulted.
enum class Category : uint8_t {
  kAtom,
  kConstant,
  kList,
  kTuple,
  kDict,
  kNamedTuple,
  kOrderedDict,
  kSet,
  kTensor,
  kParameter,
  kObject,
  kModule,
  kTransparent,
  kSpecial,
  kHooked,
  kOpaque,
};

// Whether the copy protocol alone would copy this category wrongly, or slowly, where no shortcut
// applies.
inline bool needs_general_path(Category category) {
  return category == Category::kTensor || category == Category::kParameter ||
         category == Category::kSpecial || category == Category::kOpaque;
}

inline bool is_scalar(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  return object == Py_None || type == &PyUnicode_Type || type == &PyLong_Type ||
         type == &PyBool_Type || type == &PyFloat_Type;
}

inline PyObject* deepcopy_name() {
  static constinit Interned name("__deepcopy__");
  return name.get();
}

struct Field {
  PyObject* name;
  PyObject* value;
};

// What a module's attributes mean for its copy.
enum class Fields {
  kUnusual,  // one of them changes how it is copied
  kForSetState,
  kTakenAsTheyAre,  // its __setstate__ would have nothing to add
};

// The fields of Helpers in fastclone/_protocol/categories.py.
struct PythonHelpers {
  explicit PythonHelpers(PyObject* helpers);
  const Ref classify, backfilled_fields, unusual_field, copyreg_table, copy_table;
  const Ref getattr, guard_hook, read_recipe, set_state, append, frame_copying;
};

class Rules {
 public:
  explicit Rules(PyObject* helpers) : python(helpers) {}

  Category category_of(PyTypeObject* type, c10::function_ref<void()> before_asking);

  // Whether an instance's attributes leave its class's way of copying as it is.
  static bool has_no_own_hooks(PyObject* attributes);
  Fields judge_module(PyTypeObject* type, std::span<const Field> fields);

  const PythonHelpers python;

 private:
  struct Answer {
    const PyTypeObject* type;
    Category category;
    // The fields that the class's __setstate__ supplies, or null if it may do more.
    Ref backfilled_fields = {};
    // Instances of one class nearly always have the same names in the same order.
    std::vector<Ref> last_names = {};
    std::optional<Fields> last_verdict = {};
  };
  Answer ask_python(PyTypeObject* type) const;
  std::optional<Category> known_category(const PyTypeObject* type);
  void file(unsigned tag, Answer answer);
  // The stored answer for `type`, or null. The caller must hold the mutex.
  Answer* known(const PyTypeObject* type);
  Fields judge_names(std::span<const Field> fields, PyObject* backfilled_fields) const;

  // The answers by version tag. CPython gives a class a new tag whenever it or a base changes, so
  // no entry can go stale.
  ska::flat_hash_map<unsigned, Answer> answers_;
  TableMutex mutex_;
};

// Spares one walk from consulting the copy tables for every object.
class RecentCategories {
 public:
  explicit RecentCategories(Rules& rules) : rules_(rules) {}

  Category of(PyObject* object, c10::function_ref<void()> before_asking = [] {}) {
    PyTypeObject* type = Py_TYPE(object);
    const size_t slot = (reinterpret_cast<uintptr_t>(type) * 0x9E3779B97F4A7C15u) >> 58;
    PyObject* cls = reinterpret_cast<PyObject*>(type);
    if (!(filled_ >> slot & 1) || types_[slot] != cls) {
      Borrowed held = borrowed(cls);
      categories_[slot] = rules_.category_of(type, before_asking);
      types_[slot] = std::move(held);
      filled_ |= uint64_t{1} << slot;
    }
    return categories_[slot];
  }

  // To be called after any Python code has run.
  void forget() { filled_ = 0; }

 private:
  Rules& rules_;
  // A bit per slot, so that the slots themselves never need clearing.
  uint64_t filled_ = 0;
  std::array<Borrowed, 64> types_;
  std::array<Category, 64> categories_;
};

}  // namespace fastclone::python
