// The shortcut for a clone of an object that needs none of its steps.
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "../memory/overlap.h"
#include "../memory/pages.h"
#include "bridge.h"
#include "nesting.h"
#include "walker.h"

namespace fastclone::python {
namespace {

// deepcopy copies a Parameter's own elements, and the whole storage of any other tensor.
bool is_copied_alike(PyObject* object) {
  const at::Tensor& tensor = unwrap(object);
  if (!(is_readable(tensor) || is_plain_meta(tensor)) || !is_bare_but_for_gradient(object)) {
    return false;
  }
  if (is_parameter(object)) return true;
  const bool is_leaf = !tensor.requires_grad() || (!tensor.is_view() && tensor.is_leaf());
  return is_leaf && fills_storage(tensor) && !tensor.grad().defined();
}

bool are_apart(const std::vector<Ref>& tensors) {
  std::vector<std::optional<Range>> ranges;
  ranges.reserve(tensors.size());
  for (const Ref& tensor : tensors) ranges.push_back(storage_range(unwrap(tensor)));
  return may_overlap(ranges).empty();
}

struct Plain {
  std::vector<Ref> tensors;
  // The stops that are their own copies, and the others.
  std::vector<Ref> constants, entered;
};

// Nothing if some part makes a difference.
std::optional<Plain> survey_if_plain(Rules& rules, PyObject* look_into, PyObject* root) {
  Survey survey(rules, /*raw=*/true);
  std::vector<Ref> tensors, constants, entered, pending{Ref::borrow(root)};
  bool is_plain = true;
  // After the first difference, the survey enters nothing more.
  const auto is_over = [&](PyObject*) { return !is_plain; };
  const auto at_stop = [&](PyObject* stop) {
    if (!is_plain) return;
    const Ref parts = call(look_into, stop);
    if (parts.get() == Py_None) return void(is_plain = false);
    if (parts.get() == stop) return constants.push_back(parts);
    entered.push_back(Ref::borrow(stop));
    pending.push_back(parts);
  };
  while (is_plain && !pending.empty()) {
    const Ref next = std::move(pending.back());
    pending.pop_back();
    for (Ref& tensor : survey.scan(next, is_over, false, at_stop).tensors) {
      tensors.push_back(std::move(tensor));
    }
  }
  is_plain = is_plain && std::all_of(tensors.begin(), tensors.end(), is_copied_alike);
  if (!is_plain || !are_apart(tensors)) return std::nullopt;
  return Plain{std::move(tensors), std::move(constants), std::move(entered)};
}

}  // namespace

Ref clone_if_plain(std::shared_ptr<Rules> rules, const Ref& make_general, PyObject* look_into,
                   PyObject* choose, PyObject* root) {
  if (Nesting::count() > 0 || are_operators_observed()) return {};
  std::optional<Plain> plain = survey_if_plain(*rules, look_into, root);
  if (!plain) return {};
  const Ref chosen = choose == Py_None ? list_of({}) : call(choose, list_of(plain->tensors).get());
  if (chosen.get() == Py_None) return {};
  std::optional<c10::InferenceMode> trainable;
  if (c10::InferenceMode::is_enabled()) trainable.emplace(false);
  const OneCopy scope;
  const auto walker =
      std::make_shared<Walker>(std::move(rules), make_general, nullptr, /*goes_deep=*/true);
  const std::unique_ptr<Walker, void (*)(Walker*)> closer(walker.get(),
                                                          [](Walker* open) { open->close(); });
  for (const Ref& constant : plain->constants) walker->offer_one(constant, constant);
  std::optional<std::vector<Ref>> ahead;
  if (!plain->entered.empty()) {
    for (const auto& [source, copy] :
         copy_packed_among(plain->entered, /*with_own_tensors=*/true)) {
      walker->offer_one(source, copy);
    }
    ahead = std::move(plain->tensors);
  }
  const Ref copy = walker->deepcopy(root, std::move(ahead));
  const Ref copies = walker->copy(chosen);
  return tuple_of(copy, copies);
}

}  // namespace fastclone::python
