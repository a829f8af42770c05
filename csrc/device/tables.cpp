#include "tables.h"

#include <algorithm>

#include "../memory/plan.h"

namespace fastclone {

bool Tables::can_take(const at::Tensor& to, const at::Tensor& from, Change change) {
  if (!to.is_cuda() || to.device() != from.device() || !are_dense_alike(to, from)) return false;
  const bool moves_bits = (change.is_copy() || change.is_swap()) && to.dtype() == from.dtype();
  if (moves_bits) return !to.is_complex();
  return is_common_float(to.scalar_type()) && is_common_float(from.scalar_type());
}

void Tables::add(const at::Tensor& to, const at::Tensor& from, Change change) {
  const std::string_view job = change.is_copy() ? "copy" : change.is_swap() ? "swap" : "lerp";
  add_row(job, to, {&from}, change.counter + static_cast<uint32_t>(to.storage_offset()));
}

void Tables::add_mean(const at::Tensor& to, c10::ArrayRef<const at::Tensor*> sources) {
  add_row("mean", to, sources, 0);
}

void Tables::add_row(std::string_view job, const at::Tensor& to,
                     c10::ArrayRef<const at::Tensor*> sources, uint32_t counter) {
  const Kind kind{job, to.get_device(), to.scalar_type(), sources[0]->scalar_type()};
  auto table =
      std::find_if(tables_.begin(), tables_.end(), [&](const Table& t) { return t.kind == kind; });
  if (table == tables_.end()) table = tables_.insert(table, {kind, {}, {}});
  const auto add_place = [&](const at::Tensor& tensor) {
    const size_t begin = tensor.storage_offset() * tensor.itemsize();
    table->places.push_back({tensor.storage(), begin, begin + tensor.nbytes()});
  };
  table->heads.emplace_back(to.numel(), counter);
  add_place(to);
  for (const at::Tensor* source : sources) add_place(*source);
}

std::vector<Tables::Kind> Tables::kinds() const {
  std::vector<Kind> all;
  for (const Table& table : tables_) all.push_back(table.kind);
  return all;
}

std::vector<std::vector<int64_t>> Tables::rows() const {
  std::vector<std::vector<int64_t>> all;
  for (const auto& [kind, heads, places] : tables_) {
    std::vector<int64_t>& cells = all.emplace_back();
    cells.reserve(2 * heads.size() + places.size());
    auto place = places.begin();
    for (const auto& [count, counter] : heads) {
      cells.push_back(count), cells.push_back(counter);
      for (const auto end = place + places.size() / heads.size(); place != end; ++place) {
        TORCH_CHECK(place->end <= place->storage.nbytes(), "a storage shrank under its tensor");
        cells.push_back(reinterpret_cast<intptr_t>(place->storage.data()) + place->begin);
      }
    }
  }
  return all;
}

}  // namespace fastclone
