// Finds the tensors that a copy will reach, without running any user code.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <vector>

#include "rules.h"

namespace fastclone::python {

struct Findings {
  std::vector<Ref> tensors;
  // Objects whose contents the survey cannot vouch for.
  std::vector<Ref> stops;
  // With `list_objects`, everything visited but atoms, some of it more than once.
  std::vector<Ref> objects;
};

// Each scan goes only where earlier ones have not.
class Survey {
 public:
  // A raw survey lists all that it meets, and leaves every object that may hold more than its
  // attributes and items among the stops.
  Survey(Rules& rules, bool raw) : rules_(rules), raw_(raw) {}

  // Whether an object is copied already, and so is not to be entered.
  using IsCopied = c10::function_ref<bool(PyObject*)>;

  // Called for each stop as it is found. It may run Python code.
  using AtStop = c10::function_ref<void(PyObject*)>;

  Findings scan(PyObject* root, IsCopied is_copied, bool list_objects = false,
                AtStop at_stop = nullptr);

  // Starts recording what holds what. The next scan's root is a list of `holder`'s parts.
  void note_holder(PyObject* holder) { holder_ = holder; }
  // By address, these objects and all that the scans have found to hold them, at any depth.
  std::vector<uintptr_t> leading_to(std::vector<uintptr_t> objects);

 private:
  class Scan;
  Rules& rules_;
  bool raw_;
  ska::flat_hash_set<const PyObject*> seen_;
  // Keeps an address in seen_ from being reused.
  std::vector<Ref> kept_;
  const PyObject* holder_ = nullptr;
  // The addresses of a part and of its holder.
  std::vector<std::pair<uintptr_t, uintptr_t>> links_;
};

}  // namespace fastclone::python
