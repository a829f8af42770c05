// What the other files need from torch's Python layer. bindings.cpp defines it, so that only one
// file compiles those headers.
#pragma once

#include <memory>

#include "../batch.h"
#include "ref.h"

namespace fastclone::python {

class Walker;

bool is_exact_tensor(PyObject* object);
bool is_parameter(PyObject* exact_tensor);
const at::Tensor& unwrap(PyObject* tensor);
// Null if it is not an untyped storage.
c10::Storage unwrap_storage(PyObject* object);
// `tensor` must be new. It becomes an instance of `type`: Tensor or Parameter.
Ref wrap(at::Tensor tensor, PyTypeObject* type);
Ref wrap(const c10::Storage& storage);
Ref wrap(std::shared_ptr<Walker> walker);

// Whether a mode, a transform or the tracer expects to see each operator.
bool are_operators_observed();

// Allocates and fills a batch, without the GIL if that takes long, and counts it.
void complete(Batch& batch);

void set_python_error(std::exception_ptr error);

}  // namespace fastclone::python
