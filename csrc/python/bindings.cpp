// The Python module. Its functions are described in fastclone/_C.pyi.
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pybind11/stl.h>
#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_variable.h>

#include <system_error>

#include "../memory/overlap.h"
#include "../ops/snapshot.h"
#include "../ops/update.h"
#include "binding_helpers.h"
#include "bridge.h"
#include "collector.h"
#include "script_bindings.h"
#include "shortcuts.h"
#include "walker.h"
#include "write_bindings.h"

namespace fastclone::python {
namespace {

// torch 2.10 and later can wrap a tensor as a subclass at once.
template <typename Tensor>
auto wrap_as(const Tensor& tensor, PyTypeObject* type, int)
    -> decltype(THPVariable_Wrap(tensor, type)) {
  return THPVariable_Wrap(tensor, type);
}

template <typename Tensor>
PyObject* wrap_as(const Tensor& tensor, PyTypeObject* type, long) {
  Ref object = Ref::steal(THPVariable_Wrap(tensor));
  if (Py_TYPE(object.get()) != type) {
    checked(PyObject_SetAttrString(object, "__class__", reinterpret_cast<PyObject*>(type)));
  }
  return object.release();
}

// Tensor::is_leaf throws for some views whose base has been written to.
bool is_leaf(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return !meta || !meta->grad_fn_;
}

// torch 2.10 and later let a leaf choose its gradient's type.
template <typename Tensor>
bool has_own_grad_dtype(const Tensor& tensor) {
  if constexpr (requires { tensor.grad_dtype(); }) {
    return is_leaf(tensor) && tensor.grad_dtype() != tensor.scalar_type();
  }
  return false;
}

// Tensor::grad would warn for one that is no leaf.
bool has_gradient(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta && meta->grad_.defined();
}

// The mode behind torch.set_default_device leaves copies alone.
bool has_observing_function_mode() {
  using Modes = at::impl::PythonTorchFunctionTLS;
  if (!at::impl::torch_function_mode_enabled()) return false;
  const auto& bottom = Modes::get_stack_at(0);
  const py::handle type = py::type::handle_of(bottom->ptr(&bottom->pyinterpreter()));
  return Modes::stack_len() > 1 ||
         !type.is(py::module_::import("torch.utils._device").attr("DeviceContext"));
}

PyObject* optional_dict(py::handle memo) {
  if (memo.is_none()) return nullptr;
  if (!PyDict_Check(memo.ptr())) throw py::type_error("memo must be a dict");
  return memo.ptr();
}

// Described in fastclone/_pipeline/batch.py.
struct Request {
  explicit Request(py::handle request) : fields(request.cast<py::tuple>()) {}

  const at::Tensor& source() const { return exact_tensor(fields[0]); }
  auto dtype() const { return fields[1].cast<std::optional<at::ScalarType>>(); }
  auto device() const { return fields[2].cast<std::optional<at::Device>>(); }

  Ref as_leaf(at::Tensor copy) const {
    auto* type = reinterpret_cast<PyTypeObject*>(py::object(fields[3]).ptr());
    if (!THPVariable_CheckTypeExact(type)) throw py::type_error("not Tensor or Parameter");
    if (fields[4].cast<bool>()) copy.set_requires_grad(true);
    return wrap(std::move(copy), type);
  }

  py::tuple fields;
};

py::object copy_tensors(const py::list& asked, const py::object& allocate) {
  CpuAllocator allocator;
  if (!allocate.is_none()) {
    allocator = [&](size_t nbytes) { return allocate(nbytes).cast<at::Storage>(); };
  }
  Batch batch(allocator);
  std::vector<Ref> copies;
  copies.reserve(asked.size());
  for (py::handle item : asked) {
    const Request request(item);
    copies.push_back(
        request.as_leaf(batch.add(request.source(), request.dtype(), request.device())));
  }
  complete(batch);
  return to_list(std::move(copies));
}

py::object map_sealed(const SealedTensors& sealed, const std::vector<Layout>& layouts,
                      const py::list& asked) {
  auto tensors = sealed.map(layouts);
  if (!tensors) return py::none();
  if (tensors->size() != asked.size()) throw py::value_error("every tensor needs one request");
  std::vector<Ref> copies;
  copies.reserve(asked.size());
  for (at::Tensor& tensor : *tensors) {
    copies.push_back(Request(asked[copies.size()]).as_leaf(std::move(tensor)));
  }
  return to_list(std::move(copies));
}

py::object empty_like(const py::list& tensors) {
  if (!std::all_of(tensors.begin(), tensors.end(),
                   [](py::handle t) { return is_readable(exact_tensor(t)); }))
    return py::none();
  const CollectorPause pause;
  Batch batch;
  batch.leave_unfilled();
  std::vector<Ref> made;
  made.reserve(tensors.size());
  for (py::handle tensor : tensors) {
    made.push_back(
        wrap(batch.add(exact_tensor(tensor)), reinterpret_cast<PyTypeObject*>(THPVariableClass)));
  }
  batch.allocate();
  return to_list(std::move(made));
}

// Nothing if there is no telling where its memory lies.
std::optional<Range> range_of(py::handle object) {
  if (THPVariable_Check(object.ptr())) return storage_range(unwrap(object.ptr()));
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_STRIDES) != 0)
    return PyErr_Clear(), std::nullopt;
  const char* first = static_cast<const char*>(view.buf);
  Range range{first, first + (view.len ? view.itemsize : 0)};
  for (int dim = 0; dim < view.ndim && view.len; ++dim) {
    (view.strides[dim] < 0 ? range.begin : range.end) += (view.shape[dim] - 1) * view.strides[dim];
  }
  PyBuffer_Release(&view);
  return range;
}

py::list overlapping(const py::list& objects) {
  std::vector<std::optional<Range>> ranges;
  ranges.reserve(objects.size());
  for (py::handle object : objects) ranges.push_back(range_of(object));
  py::list found;
  for (const size_t index : may_overlap(ranges)) found.append(objects[index]);
  return found;
}

void bind_graph(py::module_& module) {
  py::class_<Rules, std::shared_ptr<Rules>>(module, "Rules", py::module_local())
      .def(py::init([](py::handle helpers) { return std::make_shared<Rules>(helpers.ptr()); }));
  py::class_<Survey>(module, "Survey", py::module_local())
      .def(py::init<Rules&, bool>(), py::keep_alive<1, 2>())
      .def("scan",
           [](Survey& survey, py::handle root, py::handle memo, bool list_objects) {
             PyObject* copied = optional_dict(memo);
             const auto is_copied = [&](PyObject* met) {
               return copied && lookup(copied, id_of(met));
             };
             Findings found = survey.scan(root.ptr(), is_copied, list_objects);
             return py::make_tuple(to_list(std::move(found.tensors)),
                                   to_list(std::move(found.stops)),
                                   to_list(std::move(found.objects)));
           })
      .def("note_holder",
           [](Survey& survey, py::handle holder) { survey.note_holder(holder.ptr()); })
      .def("leading_to", &Survey::leading_to);
  py::class_<Walker, std::shared_ptr<Walker>>(module, "Walker", py::module_local())
      .def(py::init([](std::shared_ptr<Rules> rules, py::handle make_general, py::handle memo) {
        return std::make_shared<Walker>(std::move(rules), own(make_general), optional_dict(memo),
                                        /*goes_deep=*/true);
      }))
      .def("copy", [](Walker& walker, py::handle x) { return to_python(walker.copy(x.ptr())); })
      .def("prepare", [](Walker& walker, py::handle root) { walker.prepare(root.ptr()); })
      .def("offer", [](Walker& walker, const py::list& sources,
                       const py::list& copies) { walker.offer(sources.ptr(), copies.ptr()); })
      .def("close", &Walker::close);
  module.def("places_in_tree", [](const py::tuple& place, const py::tuple& rules) {
    const auto at = [&](size_t i) { return rules[i].ptr(); };
    return to_python(
        places_in_tree(place.ptr(), {at(0), {at(1), at(2), at(3)}, at(4), at(5), at(6)}));
  });
  module.def("clone_if_plain",
             [](std::shared_ptr<Rules> rules, py::handle make_general, py::handle look_into,
                py::handle choose, py::handle root) -> py::object {
               Ref found = clone_if_plain(std::move(rules), own(make_general), look_into.ptr(),
                                          choose.ptr(), root.ptr());
               return found ? to_python(std::move(found)) : py::none();
             });
  module.def("bind_deepcopy",
             [](std::shared_ptr<Rules> rules, py::handle make_general, py::handle declined) {
               return to_python(bind_deepcopy(std::move(rules), own(make_general), own(declined)));
             });
}

void bind_tensors(py::module_& module) {
  module.def("copy_tensors", copy_tensors);
  module.def("empty_like", empty_like);
  struct Block {
    std::optional<OneCopy> scope;
  };
  py::class_<Block>(module, "OneCopy", py::module_local())
      .def(py::init<>())
      .def("__enter__", [](Block& block) { block.scope.emplace(); })
      .def("__exit__", [](Block& block, const py::args&) { block.scope.reset(); });
  module.def("kept_bytes", kept_bytes);
  module.def("give_back_kept_pages", give_back_kept_pages);
  module.def("chosen_loops", chosen_loops);
  module.def("force_loop", force_loop);
  module.def("overlapping", overlapping);
  module.def("maybe_not_bare", [](const py::list& tensors, bool with_parameter_gradients) {
    py::list found;
    for (py::handle object : tensors) {
      const at::Tensor& tensor = exact_tensor(object);
      const bool is_bare =
          tensor.defined() && is_bare_but_for_gradient(object.ptr()) &&
          (!has_gradient(tensor) || (!with_parameter_gradients && is_parameter(object.ptr())));
      if (!is_bare) found.append(object);
    }
    return found;
  });
  module.def("storage_ids", [](const py::list& objects, bool with_meta) {
    std::vector<size_t> ids;
    for (py::handle object : objects) {
      const at::Tensor& tensor = exact_tensor(object);
      ids.push_back(is_readable(tensor) || (with_meta && is_plain_meta(tensor))
                        ? reinterpret_cast<size_t>(tensor.storage().unsafeGetStorageImpl())
                        : 0);
    }
    return ids;
  });
  py::class_<SealedTensors>(module, "SealedTensors", py::module_local())
      .def(py::init([](const py::list& asked) {
        std::vector<at::Tensor> sources;
        for (py::handle item : asked) {
          const Request request(item);
          const at::Tensor& source = request.source();
          TORCH_CHECK(is_readable(source), "only ordinary tensors can be frozen");
          sources.push_back(alias_of(source));
        }
        ++native_calls;
        return without_gil_if(true, [&] { return std::make_unique<SealedTensors>(sources); });
      }))
      .def("map", [](const SealedTensors& sealed, const py::list& asked) {
        std::vector<Layout> layouts;
        for (py::handle item : asked) {
          const Request request(item);
          TORCH_CHECK(is_plain(request.source()), "only ordinary tensors are frozen");
          layouts.push_back(Layout::of(request.source()));
        }
        return map_sealed(sealed, layouts, asked);
      });
  module.def("swap_memory", [](const py::list& ours, const py::list& theirs) {
    for (size_t i = 0; i < std::min(ours.size(), theirs.size()); ++i) {
      swap_memory(exact_tensor(ours[i]).storage(), exact_tensor(theirs[i]).storage());
    }
  });
  module.def("are_operators_observed", are_operators_observed);
  module.def("native_calls", [] { return native_calls.load(); });
  module.def("force_fused", force_fused);
  module.def("huge_pages", os::huge_pages);
}

}  // namespace

void set_python_error(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const PythonError&) {
  } catch (py::error_already_set& raised) {
    raised.restore();
  } catch (const py::builtin_exception& raised) {
    raised.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_RuntimeError, "out of memory while copying");
  } catch (const std::system_error& failure) {
    PyErr_SetString(PyExc_OSError, failure.what());
  } catch (const std::exception&) {
    torch::translate_exception_to_python(error);
  }
}

bool is_exact_tensor(PyObject* object) { return THPVariable_CheckExact(object); }

bool is_parameter(PyObject* exact_tensor) {
  return reinterpret_cast<PyObject*>(Py_TYPE(exact_tensor)) != THPVariableClass;
}

bool is_bare_but_for_gradient(PyObject* exact_tensor) {
  const auto* variable = reinterpret_cast<const THPVariable*>(exact_tensor);
  const at::Tensor& tensor = unwrap(exact_tensor);
  const auto views_a_parameter = [&] {
    const Ref base = Ref::steal(THPVariable_Wrap(tensor._base()));
    return reinterpret_cast<PyObject*>(Py_TYPE(base.get())) != THPVariableClass;
  };
  return !has_attributes(exact_tensor) && !variable->backward_hooks &&
         !variable->post_accumulate_grad_hooks && !(tensor.is_view() && views_a_parameter()) &&
         !(tensor.requires_grad() && has_own_grad_dtype(tensor));
}

const at::Tensor& unwrap(PyObject* tensor) { return THPVariable_Unpack(tensor); }

c10::Storage unwrap_storage(PyObject* object) {
  return THPStorage_Check(object) ? THPStorage_Unpack(object) : c10::Storage();
}

Ref wrap(at::Tensor tensor, PyTypeObject* type) {
  const bool is_base = reinterpret_cast<PyObject*>(type) == THPVariableClass;
  return Ref::steal(is_base ? THPVariable_Wrap(std::move(tensor)) : wrap_as(tensor, type, 0));
}

Ref wrap(const c10::Storage& storage) { return Ref::steal(THPStorage_Wrap(storage)); }

Ref wrap(std::shared_ptr<Walker> walker) { return own(py::cast(std::move(walker))); }

bool are_operators_observed() {
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  return has_observing_function_mode() || c10::impl::TorchDispatchModeTLS::any_modes_set() ||
         (included | c10::default_included_set) != c10::default_included_set;
}

void complete(Batch& batch) {
  ++native_calls;
  batch.allocate();
  without_gil_if(batch.is_slow(), [&] { return batch.fill(), true; });
}

}  // namespace fastclone::python

PYBIND11_MODULE(_C, module, py::mod_gil_not_used()) {
  py::register_local_exception_translator(fastclone::python::set_python_error);
  fastclone::python::bind_graph(module);
  fastclone::python::bind_tensors(module);
  fastclone::python::bind_script(module);
  fastclone::python::bind_writes(module);
}
