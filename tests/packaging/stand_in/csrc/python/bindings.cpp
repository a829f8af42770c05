// A native module that compiles in a moment, for the tests of the loader.
#include <Python.h>

#include "../answer.h"

static PyObject* huge_pages(PyObject*, PyObject*) { return PyUnicode_FromString("never"); }
static PyObject* kept_bytes(PyObject*, PyObject*) { return PyLong_FromLong(0); }
static PyObject* chosen_loops(PyObject*, PyObject*) { return PyList_New(0); }

PyMODINIT_FUNC PyInit__C() {
  static PyMethodDef methods[] = {{"huge_pages", huge_pages, METH_NOARGS, nullptr},
                                  {"kept_bytes", kept_bytes, METH_NOARGS, nullptr},
                                  {"chosen_loops", chosen_loops, METH_NOARGS, nullptr},
                                  {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};
  PyObject* module = PyModule_Create(&definition);
  if (module != nullptr) PyModule_AddIntConstant(module, "answer", answer());
  return module;
}
