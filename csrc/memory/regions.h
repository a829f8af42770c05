// Which parts of our mappings are in use, and which are kept for reuse. Not safe for threads.
#pragma once

#include <map>

#include "pages.h"

namespace fastclone {

class Regions {
 public:
  size_t count() const { return mappings_.size(); }
  size_t kept_bytes() const { return kept_bytes_; }

  // Takes over a mapping, even if it throws. Blocks that may be kept have the size of the whole
  // copy for their `copy_size`, and the others 0.
  void add(char* mapping, const Blocks& blocks, size_t copy_size);

  // Null if no kept range has room.
  char* reuse(size_t nbytes, size_t copy_size);

  // Keeps the block if no more than `allowance` bytes are then kept. Returns its `copy_size`.
  size_t free(char* block, size_t allowance) noexcept;

  // Lets the kernel take the kept pages, without our losing those that it does not.
  void offer_kept() noexcept;
  void release_kept() noexcept;

 private:
  struct Range {
    size_t nbytes;
    size_t copy_size;
  };
  using Ranges = std::map<char*, Range>;
  struct Mapping {
    size_t nbytes;
    bool has_holes = false;
  };
  using Mappings = std::map<char*, Mapping>;

  static bool overlaps(const Ranges& ranges, char* begin, char* end);
  bool is_used(char* begin, char* end) const;
  void keep(Ranges::node_type range, Mappings::iterator mapping);
  void discard(char* begin, size_t nbytes);

  Mappings mappings_;
  Ranges live_, kept_;
  size_t kept_bytes_ = 0;
  // Where the last block was taken from. A copy like the last one fits block after block.
  char* cursor_ = nullptr;
  bool all_offered_ = true;
};

}  // namespace fastclone
