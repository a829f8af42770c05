// A shortcut through the rebuild: copies builtin containers, hookless objects and modules, and
// hands everything else to the general path in Python (fastclone/_rebuild.py).
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "memo.h"
#include "survey.h"

namespace fastclone::python {

class Walker : public std::enable_shared_from_this<Walker> {
 public:
  // make_general(walker, memo) is called on first need, and returns the general path: an object
  // with the methods copy_unknown(x) and copy_deep(x).
  Walker(std::shared_ptr<Rules> rules, Ref make_general, PyObject* memo);

  // Whether this thread's nested walks have used up their share of the C stack.
  static bool is_too_deep();

  Ref copy(PyObject* object);

  // Copies the tensors under `root` in one batch, as deepcopy would, to be used when reached.
  void prepare(PyObject* root);

  // Supplies the finished copy of a tensor or a callable, to be used when it is reached.
  void offer(PyObject* source, PyObject* copy);

  // Breaks the reference cycle with the general path.
  void close();

 private:
  class Visit;
  class Outside;
  struct Waiting {
    Ref source;
    Ref finished;
    at::Tensor batched;
    c10::Storage source_storage;
  };

  Ref visit(PyObject* object, bool unshared = false);
  Ref copy_known(PyObject* object, Kind kind, bool unshared);
  Ref copy_by_hook(PyObject* object);
  Ref take_offer(PyObject* object);
  Ref copy_list(PyObject* list, bool unshared);
  Ref copy_tuple(PyObject* tuple);
  Ref copy_dict(PyObject* dict, bool unshared);
  Ref copy_ordered_dict(PyObject* dict, bool unshared);
  Ref copy_set(PyObject* set, bool unshared);
  Ref copy_tensor(PyObject* tensor, Kind kind);
  Ref copy_instance(PyObject* instance, Kind kind);
  Ref copy_module_state(PyObject* attributes);
  void set_item(PyObject* dict, PyObject* key, PyObject* value);
  Ref hand_over(const char* method, PyObject* object);

  std::shared_ptr<Rules> rules_;
  RecentKinds kinds_;
  Survey survey_;
  Memo memo_;
  Ref make_general_, general_;
  const char* stack_start_ = nullptr;
  size_t python_calls_ = 0;
  ska::flat_hash_map<const PyObject*, Waiting> waiting_;
};

}  // namespace fastclone::python
