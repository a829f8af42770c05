// What the other files need from torch's Python layer. bindings.cpp defines it, so that only one
// file compiles those headers.
#pragma once

#include <memory>

#include "../ops/batch.h"
#include "ref.h"

namespace fastclone::python {

class Walker;

bool is_exact_tensor(PyObject* object);
bool is_parameter(PyObject* exact_tensor);
// Like is_bare in fastclone/_internals/autograd.py, but ignores a gradient. It may err towards
// false.
bool is_bare_but_for_gradient(PyObject* exact_tensor);
const at::Tensor& unwrap(PyObject* tensor);
// Null if `object` is not an untyped storage.
c10::Storage unwrap_storage(PyObject* object);
// `tensor` must be new. It becomes an instance of `type`: Tensor or Parameter.
Ref wrap(at::Tensor tensor, PyTypeObject* type);
Ref wrap(const c10::Storage& storage);
Ref wrap(std::shared_ptr<Walker> walker);

// Whether a mode, a transform or the tracer expects to see each operator.
bool are_operators_observed();

// Allocates and fills a batch, without the GIL if that takes long, and counts it.
void complete(Batch& batch);

// Copies the packed weights of quantized layers among `objects`, as (source, copy) pairs. May
// release the GIL.
std::vector<std::pair<Ref, Ref>> copy_packed_among(const std::vector<Ref>& objects,
                                                   bool with_own_tensors);

void set_python_error(std::exception_ptr error);

}  // namespace fastclone::python
