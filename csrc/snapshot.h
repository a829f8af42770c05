// Tensors frozen in a sealed file, from which copy-on-write copies are mapped.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "pages.h"
#include "plan.h"
#include "system.h"
#include "transfers.h"

namespace fastclone {

class SealedTensors {
 public:
  struct Request {
    at::Tensor source;
    std::optional<at::ScalarType> dtype;
  };

  // Holds the compacted elements of each request, on the CPU. Throws std::system_error where the
  // system cannot supply the file.
  explicit SealedTensors(const std::vector<Request>& requests);

  // How each request's elements lie in the file.
  const std::vector<Layout>& layouts() const { return layouts_; }

  // A tensor per request, in one new private mapping, each with a layout that fits its bytes.
  // Nothing if there is no mapping to be had.
  std::optional<std::vector<at::Tensor>> map(const std::vector<Layout>& layouts) const;

 private:
  std::vector<Layout> layouts_;
  Blocks blocks_{kSplitAlignment};
  std::unique_ptr<os::SealedFile> file_;
};

}  // namespace fastclone
