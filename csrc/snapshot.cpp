#include "snapshot.h"

#include "batch.h"

namespace fastclone {

SealedTensors::SealedTensors(const std::vector<Request>& requests) {
  for (const Request& request : requests) {
    const at::Tensor& source = request.source;
    TORCH_CHECK(is_readable(source) && source.numel() > 0, "only tensors with data can be frozen");
    layouts_.push_back(Layout::compact(source, request.dtype.value_or(source.scalar_type())));
    blocks_.append(layouts_.back().nbytes());
  }
  file_ = std::make_unique<os::SealedFile>(blocks_.mapping_size());
  for (size_t i = 0; i < requests.size(); ++i) {
    at::Tensor bytes = requests[i].source;
    const at::ScalarType dtype = layouts_[i].dtype;
    if (!bytes.is_cpu() || !bytes.is_non_overlapping_and_dense() || bytes.scalar_type() != dtype) {
      Batch batch;
      bytes = batch.add(requests[i].source, dtype, at::kCPU);
      batch.allocate();
      batch.fill();
    }
    // The system call checks the address, so a source that is freed meanwhile cannot crash it.
    file_->write(blocks_.all()[i].offset, first_byte(bytes), blocks_.all()[i].nbytes);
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
