#include "snapshot.h"

namespace fastclone {

SealedTensors::SealedTensors(const std::vector<at::Tensor>& sources) {
  std::vector<Layout> layouts;
  for (const at::Tensor& source : sources) {
    TORCH_CHECK(is_readable(source) && source.numel() > 0, "only tensors with data can be frozen");
    layouts.push_back(Layout::compact(source, source.scalar_type()));
    blocks_.append(layouts.back().nbytes());
  }
  file_ = std::make_unique<os::SealedFile>(blocks_.mapping_size());
  {
    // Through a mapping, so that it takes every thread.
    const auto mapping = file_->map_for_writing(blocks_.mapping_size());
    Transfers transfers;
    transfers.use_fresh_mapping(mapping.get(), blocks_.mapping_size());
    for (size_t i = 0; i < sources.size(); ++i) {
      const auto [offset, nbytes] = blocks_.all()[i];
      c10::DataPtr unowned(mapping.get() + offset, c10::Device(c10::kCPU));
      const c10::Storage storage(c10::Storage::use_byte_size_t(), nbytes, std::move(unowned));
      transfers.add(layouts[i].over(storage), sources[i]);
    }
    transfers.run();
  }
  file_->seal();
}

std::optional<std::vector<at::Tensor>> SealedTensors::map(
    const std::vector<Layout>& layouts) const {
  TORCH_CHECK(layouts.size() == blocks_.all().size(), "every frozen tensor needs one layout");
  for (size_t i = 0; i < layouts.size(); ++i) {
    TORCH_CHECK(layouts[i].nbytes() <= blocks_.all()[i].nbytes, "a layout exceeds its storage");
  }
  char* mapping = can_spare_mapping() ? file_->map_private(blocks_.mapping_size()) : nullptr;
  if (!mapping) return std::nullopt;
  std::vector<c10::DataPtr> memory = carve(mapping, blocks_);
  std::vector<at::Tensor> tensors;
  tensors.reserve(layouts.size());
  for (size_t i = 0; i < layouts.size(); ++i) {
    tensors.push_back(layouts[i].over(cpu_storage(std::move(memory[i]), blocks_.all()[i].nbytes)));
  }
  return tensors;
}

void swap_memory(const c10::Storage& a, const c10::Storage& b) {
  TORCH_CHECK(a.nbytes() == b.nbytes() && a.device() == b.device(), "the storages differ");
  // Another thread may be reading `a`, which is never without memory.
  c10::DataPtr memory = b.set_data_ptr(c10::DataPtr(nullptr, b.device()));
  b.set_data_ptr_noswap(a.set_data_ptr(std::move(memory)));
}

}  // namespace fastclone
