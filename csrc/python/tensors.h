// The copies of tensors that a walk hands out: batched as they are met, or made ahead.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <optional>
#include <vector>

#include "../ops/batch.h"
#include "ref.h"

namespace fastclone::python {

class TensorCopies {
 public:
  // Adds an exact Tensor or Parameter to the open batch. Undefined if torch's copy of it would be
  // more than its bytes, its layout and requires_grad.
  at::Tensor start(PyObject* source);

  // Starts the copy of each source, and keeps it until `take` asks for it.
  void start_ahead(std::vector<Ref> sources);

  // Undefined if none was made ahead, or if a hook has since made it unfit.
  at::Tensor take(PyObject* source);

  // The copy of a meta tensor, which torch ties to no other. Undefined as for start.
  static at::Tensor on_meta(PyObject* source);

  // A Tensor's copy over the finished copy of its storage. Undefined if that will not do.
  static at::Tensor view(PyObject* source, c10::Storage copied);

  // Completes the open batch, if there is one. May release the GIL.
  void finish();

  void clear();

 private:
  struct Waiting {
    Ref source;
    at::Tensor copy;
    c10::Storage source_storage;
  };

  std::optional<Batch> batch_;
  ska::flat_hash_map<const PyObject*, Waiting> waiting_;
};

}  // namespace fastclone::python
