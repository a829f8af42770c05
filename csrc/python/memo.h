// The copy protocol's memo, kept out of Python until Python code could look at it.
//
// Entering a model's many small containers in a real dict costs as much as copying them. So
// entries wait in a log, and publish() writes them exactly as the standard library and torch
// would have. From then on the dict is the only record.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/flat_hash_map.h>

#include <deque>
#include <vector>

#include "ref.h"

namespace fastclone::python {

class Memo {
 public:
  // A caller's dict is public from the start. Null means that there is none.
  explicit Memo(PyObject* dict) : dict_(Ref::borrow(dict)) {}

  // Null until published.
  PyObject* dict() const { return dict_; }
  PyObject* publish();

  // Null if the object has not been copied.
  Ref find(PyObject* source) const;

  // An object that is `unshared` cannot be met again except through Python.
  void remember(PyObject* source, PyObject* copy, bool unshared = false);

  // Writes an entry again, once its copy is complete.
  void confirm(PyObject* source, PyObject* copy);

  // Files a storage's copy where Tensor.__deepcopy__ looks for it. False if another is there.
  bool remember_storage(const c10::Storage& source, const c10::Storage& copy);

 private:
  Ref dict_;
  std::deque<std::pair<Ref, Ref>> log_;
  ska::flat_hash_map<const PyObject*, PyObject*> shared_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
  Ref keep_alive_key_;
};

}  // namespace fastclone::python
