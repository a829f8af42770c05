// The in-place calls of the Python module.
#pragma once

#include "../cpu/prefetch.h"
#include "../ops/mean.h"
#include "../ops/update.h"
#include "binding_helpers.h"
#include "shortcuts.h"

namespace fastclone::python {

// A list's items, as a TensorAt wants them.
struct Items {
  const at::Tensor& operator()(size_t i) const {
    const Py_ssize_t ahead = i + 2 * kLookAhead;
    if (ahead < PyList_GET_SIZE(list)) prefetch(PyList_GET_ITEM(list, ahead), 0);
    return exact_tensor(PyList_GET_ITEM(list, i));
  }
  PyObject* list;
};

inline Items items_of(py::handle list, size_t count) {
  if (!PyList_Check(list.ptr()) || py::len(list) != count)
    throw py::value_error("every target needs one source");
  return {list.ptr()};
}

inline Update plan_update(const py::list& targets, const py::list& sources, size_t changed,
                          std::optional<double> weight, bool has_kernel) {
  const size_t count = targets.size();
  const Change change = weight ? Change{*weight} : Change::swap();
  return Update(count, items_of(targets, count), items_of(sources, count), changed, change,
                has_kernel);
}

inline void run_update(Update& plan, bool non_blocking, uint64_t step) {
  ++native_calls;
  plan.bump_versions();
  if (plan.first_rounded()) plan.set_step(step);
  without_gil_if(plan.is_slow(), [&] { return plan.run(non_blocking), true; });
}

inline Mean plan_mean(const py::list& targets, const py::list& sources, std::vector<double> steps,
                      size_t positives, std::pair<double, double> totals, size_t leader,
                      bool are_new, bool has_kernel) {
  if (positives == 0 || positives > steps.size() || steps.size() > sources.size() ||
      leader >= steps.size())
    throw py::value_error("the steps do not fit the sources");
  std::vector<Items> lists;
  for (py::handle list : sources) lists.push_back(items_of(list, targets.size()));
  return Mean(targets.size(), items_of(targets, targets.size()), {lists.begin(), lists.end()},
              {std::move(steps), positives, totals.first, totals.second}, leader, are_new,
              has_kernel);
}

template <typename Plan>
std::vector<Tables::Kind> kernel_kinds(const Plan& plan) {
  return plan.tables().kinds();
}

template <typename Plan>
std::vector<py::bytes> kernel_rows(const Plan& plan) {
  std::vector<py::bytes> all;
  for (const std::vector<int64_t>& cells : plan.tables().rows()) {
    all.emplace_back(reinterpret_cast<const char*>(cells.data()), cells.size() * sizeof(int64_t));
  }
  return all;
}

inline void run_mean(const Mean& mean) {
  if (!mean.is_simple()) throw py::value_error("this mean needs a closer look");
  ++native_calls;
  mean.bump_versions();
  without_gil_if(mean.is_slow(), [&] { return mean.run(), true; });
}

inline bool have_same_shapes(const py::list& a, const py::list& b) {
  const size_t count = a.size();
  const Items ours = items_of(a, count), theirs = items_of(b, count);
  for (size_t i = 0; i < count; ++i) {
    prefetch_after(i, count, ours);
    prefetch_after(i, count, theirs);
    const at::Tensor &one = ours(i), &other = theirs(i);
    if (!is_plain(one) || !is_plain(other) || one.sizes() != other.sizes()) return false;
  }
  return true;
}

inline bool are_distinct(const py::list& objects) {
  ska::flat_hash_set<PyObject*> seen(2 * objects.size());
  return std::all_of(objects.begin(), objects.end(),
                     [&](py::handle object) { return seen.insert(object.ptr()).second; });
}

inline bool link_all(const py::dict& links, const py::dict& taken, const py::list& live,
                     const py::list& saved) {
  items_of(saved, live.size());
  std::vector<std::pair<PyObject*, Ref>> added;
  added.reserve(2 * live.size());
  // Whether the table has `value` under the `id` of `key` now.
  const auto link = [&](PyObject* table, PyObject* key, PyObject* value) {
    Ref id = Ref::steal(PyLong_FromVoidPtr(key));
    const Py_ssize_t before = PyDict_GET_SIZE(table);
    const bool agrees = set_default(table, id, value).get() == value;
    if (PyDict_GET_SIZE(table) > before) added.emplace_back(table, std::move(id));
    return agrees;
  };
  for (size_t i = 0; i < live.size(); ++i) {
    PyObject *ours = PyList_GET_ITEM(live.ptr(), i), *theirs = PyList_GET_ITEM(saved.ptr(), i);
    if (link(links.ptr(), theirs, ours) && link(taken.ptr(), ours, theirs)) continue;
    for (const auto& [table, id] : added) checked(PyDict_DelItem(table, id));
    return false;
  }
  return true;
}

inline void bind_writes(py::module_& module) {
  py::class_<Update>(module, "Update", py::module_local())
      .def(py::init(&plan_update), py::keep_alive<1, 2>(), py::keep_alive<1, 3>())
      .def_property_readonly("doubtful", &Update::doubtful)
      .def_property_readonly("leftovers", &Update::leftovers)
      .def_property_readonly("unaveraged", &Update::unaveraged)
      .def_property_readonly("first_rounded", &Update::first_rounded)
      .def_property_readonly("kernel_kinds", kernel_kinds<Update>)
      .def("kernel_rows", kernel_rows<Update>)
      .def("run", run_update);
  py::class_<Mean>(module, "Mean", py::module_local())
      .def(py::init(&plan_mean), py::keep_alive<1, 2>(), py::keep_alive<1, 3>())
      .def_property_readonly("is_simple", &Mean::is_simple)
      .def_property_readonly("unaveraged", &Mean::unaveraged)
      .def_property_readonly("kernel_kinds", kernel_kinds<Mean>)
      .def("kernel_rows", kernel_rows<Mean>)
      .def("run", run_mean);
  module.def("are_distinct", are_distinct);
  module.def("link_all", link_all);
  module.def("have_same_shapes", have_same_shapes);
  module.def("pair_by_position", [](py::handle target, py::handle source, py::handle rules,
                                    long target_roles, long source_roles, py::handle ignored) {
    return to_python(pair_by_position(target.ptr(), source.ptr(), ModuleRules(rules.ptr()),
                                      {target_roles, source_roles},
                                      ignored.is_none() ? nullptr : ignored.ptr()));
  });
  module.def(
      "list_by_name", [](py::handle root, const py::str& path, py::handle rules, long roles) {
        return to_python(list_by_name(root.ptr(), path.ptr(), ModuleRules(rules.ptr()), roles));
      });
}

}  // namespace fastclone::python
