#include "memo.h"

#include "bridge.h"

namespace fastclone::python {
namespace {

PyObject* storage_table_name() {
  static constinit Interned name("torch");
  return name.get();
}

}  // namespace

PyObject* Memo::publish() {
  if (dict_) return dict_;
  dict_ = Ref::steal(PyDict_New());
  is_secured_ = true;
  for (const auto& [source, copy] : borrowed_) hold(source, copy);
  borrowed_.clear();
  for (const auto& [source, copy] : log_) hold(source, copy);
  for (const auto& [_, pair] : storages_) remember_storage(pair.first, pair.second);
  log_.clear();
  position_in_log_.clear();
  storages_.clear();
  return dict_;
}

void Memo::secure() {
  if (std::exchange(is_secured_, true) || borrowed_.empty()) return;
  log_.reserve(log_.size() + borrowed_.size());
  position_in_log_.reserve(log_.capacity());
  for (const auto& [source, copy] : borrowed_) hold(source, copy);
  borrowed_.clear();
}

Ref Memo::find(PyObject* source) const {
  if (dict_) return lookup(dict_, id_of(source));
  const auto known = position_in_log_.find(source);
  return known == position_in_log_.end() ? Ref() : log_[known->second].second;
}

void Memo::hold(PyObject* source, PyObject* copy) {
  if (dict_) {
    confirm(source, copy);
    return keep_alive(source);
  }
  if (log_.empty()) {
    log_.reserve(kSmallModel);
    position_in_log_.reserve(kSmallModel);
  }
  log_.emplace_back(Ref::borrow(source), Ref::borrow(copy));
  position_in_log_[source] = log_.size() - 1;
}

void Memo::keep_alive(PyObject* source) {
  if (!keep_alive_key_) keep_alive_key_ = id_of(dict_);
  Ref kept = lookup(dict_, keep_alive_key_);
  if (!kept) {
    kept = Ref::steal(PyList_New(0));
    checked(PyDict_SetItem(dict_, keep_alive_key_, kept));
  }
  if (PyList_CheckExact(kept.get())) {
    checked(PyList_Append(kept, source));
  } else {
    Ref::steal(PyObject_CallMethod(kept, "append", "(O)", source));
  }
}

void Memo::confirm(PyObject* source, PyObject* copy) {
  if (dict_) checked(PyDict_SetItem(dict_, id_of(source), copy));
}

c10::Storage Memo::find_storage(const c10::Storage& source) const {
  if (!dict_) {
    const auto known = storages_.find(source.unsafeGetStorageImpl());
    return known == storages_.end() ? c10::Storage() : known->second.second;
  }
  const Ref table = lookup(dict_, storage_table_name());
  if (!table || !PyDict_CheckExact(table.get())) return {};
  const Ref filed = lookup(table, id_of(source.unsafeGetStorageImpl()));
  return filed ? unwrap_storage(filed) : c10::Storage();
}

bool Memo::remember_storage(const c10::Storage& source, const c10::Storage& copy) {
  if (!dict_) {
    auto& known = storages_[source.unsafeGetStorageImpl()];
    if (!known.first) known = {source, copy};
    return known.second.is_alias_of(copy);
  }
  const Ref source_object = wrap(source), copy_object = wrap(copy);
  if (const Ref known = find(source_object)) return known.get() == copy_object.get();
  const Ref table = set_default(dict_, storage_table_name(), Ref::steal(PyDict_New()));
  if (!PyDict_CheckExact(table.get())) return false;
  const Ref filed = set_default(table, id_of(source.unsafeGetStorageImpl()), copy_object);
  if (filed.get() != copy_object.get()) return false;
  remember(source_object, copy_object);
  return true;
}

}  // namespace fastclone::python
