// Tensors frozen in a sealed file, from which copy-on-write copies are mapped.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "../memory/pages.h"
#include "../memory/plan.h"
#include "../memory/system.h"
#include "transfers.h"

namespace fastclone {

class SealedTensors {
 public:
  // Holds the compacted elements of each source. Throws std::system_error where the system cannot
  // supply the file or its memory.
  explicit SealedTensors(const std::vector<at::Tensor>& sources);

  // A tensor per source, in one new private mapping, each with a layout that fits its bytes.
  // Nothing if there is no mapping to be had.
  std::optional<std::vector<at::Tensor>> map(const std::vector<Layout>& layouts) const;

 private:
  Blocks blocks_{kSplitAlignment};
  std::unique_ptr<os::SealedFile> file_;
};

// For two storages of one size. All views of each then lie in the other's memory.
void swap_memory(const c10::Storage& a, const c10::Storage& b);

}  // namespace fastclone
