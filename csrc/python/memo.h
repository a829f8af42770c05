// The copy protocol's memo, kept out of Python until Python code could look at it.
//
// Entering a model's many small containers in a real dict costs as much as copying them. So
// entries wait in a log, and publish() writes them exactly as the standard library and torch
// would have. From then on the dict is the only record.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <vector>

#include "rules.h"

namespace fastclone::python {

class Memo {
 public:
  // `dict` is the caller's own memo, which counts as published from the start, or null.
  explicit Memo(PyObject* dict) : dict_(Ref::borrow(dict)), is_secured_(dict) {}

  // Null until published.
  PyObject* dict() const { return dict_; }
  PyObject* publish();

  // Null if the object has not been copied.
  Ref find(PyObject* source) const;

  // An `unshared` source has one owner, whose copy will own `copy`. Until Python code runs, neither
  // can die or be met again, so the entry takes no reference and cannot be found.
  C10_ALWAYS_INLINE void remember(PyObject* source, PyObject* copy, bool unshared = false) {
    if (!unshared || is_secured_) return hold(source, copy);
    borrowed_.emplace_back(source, copy);
  }

  // One of these two must be called before any Python code runs. secure() takes references to the
  // unshared entries, for a walk that will go on. forget_unshared() drops those entries.
  void secure();
  void forget_unshared() { borrowed_.clear(); }
  bool is_secured() const { return is_secured_; }

  // Writes an entry into the published dict again, since a hook may have changed it.
  void confirm(PyObject* source, PyObject* copy);

  // The copy that was filed for a storage, or null.
  c10::Storage find_storage(const c10::Storage& source) const;

  // Files a storage's copy where Tensor.__deepcopy__ looks for it. False if another is there.
  bool remember_storage(const c10::Storage& source, const c10::Storage& copy);

 private:
  void hold(PyObject* source, PyObject* copy);
  void keep_alive(PyObject* source);

  Ref dict_;
  bool is_secured_;
  c10::SmallVector<std::pair<PyObject*, PyObject*>, 8 * kSmallModel> borrowed_;
  std::vector<std::pair<Ref, Ref>> log_;
  ska::flat_hash_map<const PyObject*, size_t> position_in_log_;
  ska::flat_hash_map<const c10::StorageImpl*, std::pair<c10::Storage, c10::Storage>> storages_;
  Ref keep_alive_key_;
};

}  // namespace fastclone::python
