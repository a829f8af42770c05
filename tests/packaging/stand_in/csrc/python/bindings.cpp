// A native module that compiles in a moment, for the tests of the loader.
#include <Python.h>

#include "../answer.h"

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
  PyObject* module = PyModule_Create(&definition);
  if (module != nullptr) PyModule_AddIntConstant(module, "answer", answer());
  return module;
}
