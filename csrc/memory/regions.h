// Tracks which parts of fastclone's mappings are in use, and which are kept for reuse. Not
// thread-safe.
#pragma once

#include <map>

#include "pages.h"

namespace fastclone {

class Regions {
 public:
  size_t count() const { return mappings_.size(); }
  size_t kept_bytes() const { return kept_bytes_; }

  // Takes ownership of a mapping, even if the call throws. `copy_size` is the size of the whole
  // copy if the blocks may be kept once they are freed, and 0 if not.
  void add(char* mapping, const Blocks& blocks, size_t copy_size);

  // Takes a block out of the kept pages. Null if no kept range has room.
  char* reuse(size_t nbytes, size_t copy_size);

  // Keeps the block if no more than `allowance` bytes are then kept. Returns its `copy_size`.
  size_t free(char* block, size_t allowance) noexcept;

  // Lets the kernel reclaim the kept pages if it needs memory. The rest stay ready for reuse.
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
  // Where the last reused block ended. A copy like the previous one fits block after block.
  char* cursor_ = nullptr;
  bool all_offered_ = true;
};

}  // namespace fastclone
