// The part of the Python module that reads TorchScript's objects.
#pragma once

#include <c10/core/InferenceMode.h>
#include <torch/csrc/jit/api/object.h>

#include "../ops/packed.h"
#include "binding_helpers.h"

namespace fastclone::python {

// The C++ object behind a TorchScript object. Null for anything else, and if torch was built with a
// pybind11 whose classes this module cannot see.
inline c10::intrusive_ptr<c10::ivalue::Object> script_object(py::handle object) {
  const py::handle type = py::detail::get_type_handle(typeid(torch::jit::Object), false);
  // py::isinstance would ask any other object for its __class__.
  if (!type || !PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())))
    return {};
  return object.cast<const torch::jit::Object&>()._ivalue();
}

std::vector<std::pair<Ref, Ref>> copy_packed_among(const std::vector<Ref>& objects,
                                                   bool with_own_tensors) {
  std::vector<std::pair<Ref, size_t>> found;
  std::vector<c10::IValue> sources;
  ska::flat_hash_map<const c10::ivalue::Object*, size_t> positions;
  for (const Ref& object : objects) {
    const auto held = script_object(object.get());
    if (!held || !is_packed_weights(*held)) continue;
    const auto [entry, is_new] = positions.emplace(held.get(), sources.size());
    if (is_new) sources.emplace_back(held);
    found.emplace_back(object, entry->second);
  }
  // The worker threads would not run in this thread's mode.
  if (found.empty() || c10::InferenceMode::is_enabled() || are_operators_observed()) return {};
  const auto copies = without_gil_if(true, [&] { return copy_packed(sources, with_own_tensors); });
  std::vector<std::pair<Ref, Ref>> pairs;
  for (auto& [source, at] : found) {
    pairs.emplace_back(std::move(source), own(py::cast(torch::jit::Object(copies[at].toObject()))));
  }
  return pairs;
}

inline py::object script_attributes(py::handle module) {
  const auto object = script_object(module);
  if (!object) return py::none();
  const c10::ClassTypePtr type = object->type();
  py::dict found;
  for (size_t slot = 0; slot < object->slots().size(); ++slot) {
    const c10::IValue& value = object->getSlot(slot);
    if (value.isModule()) continue;
    found[type->getAttributeName(slot).c_str()] = value.isTensor() ? py::cast(value.toTensor())
                                                  : value.isBool() ? py::cast(value.toBool())
                                                  : value.isNone() ? py::object(py::none())
                                                                   : py::ellipsis();
  }
  return found;
}

inline void bind_script(py::module_& module) {
  module.def("script_attributes", script_attributes);
  module.def("is_packed_weights", [](py::handle object) {
    const auto held = script_object(object);
    return held && is_packed_weights(*held);
  });
  module.def("copy_packed", [](const py::list& objects) {
    std::vector<Ref> held;
    for (py::handle object : objects) held.push_back(own(object));
    py::dict copies;
    for (auto& [source, copy] : copy_packed_among(held, /*with_own_tensors=*/true)) {
      copies[to_python(id_of(source))] = to_python(std::move(copy));
    }
    return copies;
  });
}

}  // namespace fastclone::python
