// A shortcut through the rebuild: copies what the rules know, and hands everything else to the
// general path in Python (fastclone/_protocol/copier.py).
//
// walker.cpp enters and dispatches; containers.cpp, instances.cpp and protocol.cpp copy.
#pragma once

#include <memory>

#include "collector.h"
#include "memo.h"
#include "survey.h"
#include "tensors.h"

namespace fastclone::python {

class Walker : public std::enable_shared_from_this<Walker> {
 public:
  // make_general(walker, memo) is called on first need, and returns the general path: an object
  // with the methods copy_unknown(x) and copy_deep(x). `goes_deep` is as for Nesting.
  Walker(std::shared_ptr<Rules> rules, Ref make_general, PyObject* memo, bool goes_deep);

  // Whether a deepcopy that starts here, perhaps inside a hook, is to be left to Python.
  static bool declines(PyObject* root);

  // The walker whose hook is running, if this is its memo. A deepcopy from that hook goes on with
  // it, rather than copy again the tensors that it has waiting.
  static std::shared_ptr<Walker> using_memo(PyObject* memo);

  // The whole of a deepcopy. Only here does the walker batch tensors and call hooks by itself.
  // A caller that knows `all_tensors` spares it the survey.
  Ref deepcopy(PyObject* root, std::optional<std::vector<Ref>> all_tensors = std::nullopt);

  Ref copy(PyObject* object);

  // Copies the tensors under `root` in one batch, as deepcopy would, to be used when reached.
  void prepare(PyObject* root);

  // Supplies finished copies of tensors or callables, as two lists, to be used when reached.
  void offer(PyObject* sources, PyObject* copies);
  void offer_one(PyObject* source, PyObject* copy);

  // Breaks the reference cycle with the general path.
  void close();

 private:
  class Visit;

  // Surrounds each call that may reach a copy hook, or other code that must find every tensor
  // filled.
  class Outside {
   public:
    explicit Outside(Walker& walker);
    ~Outside() { walker_.categories_.forget(); }

   private:
    Walker& walker_;
    CollectorPause::Break break_;
  };

  template <typename... Arguments>
  Ref call_outside(PyObject* function, Arguments... arguments) {
    const Outside outside(*this);
    return call(function, arguments...);
  }

  // `unshared` is as for Memo::remember.
  Ref visit(PyObject* object, bool unshared = false);
  Category category_of(PyObject* object);
  Ref copy_known(PyObject* object, Category category, bool unshared);
  Ref take_offer(PyObject* object);
  Ref hand_over(const char* method, PyObject* object);
  void batch_the_rest();
  void batch_ahead(std::vector<Ref> tensors);

  Ref copy_list(PyObject* list, bool unshared);
  Ref copy_tuple(PyObject* tuple);
  Ref copy_named_tuple(PyObject* tuple);
  Ref copy_dict(PyObject* dict, bool unshared);
  Ref copy_ordered_dict(PyObject* dict, bool unshared);
  Ref copy_set(PyObject* set, bool unshared);
  void set_item(PyObject* mapping, PyObject* key, PyObject* value);
  Ref next_outside(PyObject* iterator);

  Ref copy_tensor(PyObject* tensor, Category category, bool unshared);
  c10::Storage copied_storage_of(PyObject* tensor) const;
  Ref copy_object(PyObject* object, bool unshared);
  Ref copy_module(PyObject* module, bool unshared);
  Ref copy_method(PyObject* method);
  Ref start_instance(PyObject* instance, bool unshared);

  Ref copy_by_protocol(PyObject* object);
  Ref copy_reduced(PyObject* object);
  Ref copy_arguments(PyObject* sequence);
  Ref call_with(PyObject* function, PyObject* arguments);

  std::shared_ptr<Rules> rules_;
  RecentCategories categories_;
  Survey survey_;
  Memo memo_;
  TensorCopies tensors_;
  // Pairs of a source and its copy.
  ska::flat_hash_map<const PyObject*, std::pair<Ref, Ref>> offers_;
  // The attributes of each module that is being copied, innermost last.
  c10::SmallVector<Field, 4 * kSmallModel> fields_;
  Ref make_general_, general_;
  bool goes_deep_;
  bool follows_protocol_ = false;
  // Set while tensors join one batch as they are met, which lasts until Python code must run.
  // Most models need none, and so are never surveyed.
  PyObject* unsurveyed_root_ = nullptr;
  uintptr_t stack_floor_ = 0;
  size_t python_calls_ = 0;
};

// For a plain object, a tuple of its clone and the copies of the tensors that `choose` returns.
// Null for any other. `look_into` and `choose` are described in fastclone/_pipeline/plain.py.
Ref clone_if_plain(std::shared_ptr<Rules> rules, const Ref& make_general, PyObject* look_into,
                   PyObject* choose, PyObject* root);

// A Python function deepcopy(x, memo), which returns `declined` for what it leaves to Python.
Ref bind_deepcopy(std::shared_ptr<Rules> rules, const Ref& make_general, const Ref& declined);

}  // namespace fastclone::python
