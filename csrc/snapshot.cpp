#include "snapshot.h"

namespace fastclone {

SealedTensors::SealedTensors(const std::vector<Request>& requests) {
  for (const Request& request : requests) {
    const at::Tensor& source = request.source;
    TORCH_CHECK(is_readable(source) && source.numel() > 0, "only tensors with data can be frozen");
    layouts_.push_back(Layout::compact(source, request.dtype.value_or(source.scalar_type())));
    blocks_.append(layouts_.back().nbytes());
  }
  file_ = std::make_unique<os::SealedFile>(blocks_.mapping_size());
  {
    // Through a mapping, so that it takes every thread, and casts and transfers need no temporary.
    const auto mapping = file_->map_for_writing(blocks_.mapping_size());
    Transfers transfers;
    transfers.use_fresh_mapping(mapping.get(), blocks_.mapping_size());
    for (size_t i = 0; i < requests.size(); ++i) {
      const auto [offset, nbytes] = blocks_.all()[i];
      c10::DataPtr unowned(mapping.get() + offset, c10::Device(c10::kCPU));
      const c10::Storage storage(c10::Storage::use_byte_size_t(), nbytes, std::move(unowned));
      transfers.add(layouts_[i].over(storage), requests[i].source);
    }
    transfers.run();
  }
  file_->seal();
}

std::optional<std::vector<at::Tensor>> SealedTensors::map(
    const std::vector<Layout>& layouts) const {
  TORCH_CHECK(layouts.size() == layouts_.size(), "every frozen tensor needs one layout");
  for (size_t i = 0; i < layouts.size(); ++i) {
    TORCH_CHECK(layouts[i].nbytes() <= blocks_.all()[i].nbytes, "a layout exceeds its storage");
  }
  char* mapping = can_spare_mapping() ? file_->map_private(blocks_.mapping_size()) : nullptr;
  if (!mapping) return std::nullopt;
  std::vector<c10::DataPtr> memory = carve(mapping, blocks_);
  std::vector<at::Tensor> tensors;
  tensors.reserve(layouts_.size());
  for (size_t i = 0; i < layouts.size(); ++i) {
    tensors.push_back(layouts[i].over(cpu_storage(std::move(memory[i]), blocks_.all()[i].nbytes)));
  }
  return tensors;
}

}  // namespace fastclone
