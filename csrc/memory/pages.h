// Blocks of memory that sit side by side in one mapping, and are given back one by one.
#pragma once

#include <c10/core/Allocator.h>

#include <vector>

namespace fastclone {

constexpr size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

struct Block {
  size_t offset;
  size_t nbytes;
};

// The layout of one mapping: non-empty blocks in address order.
class Blocks {
 public:
  explicit Blocks(size_t alignment) : alignment_(alignment) {}

  Block append(size_t nbytes);
  const std::vector<Block>& all() const { return blocks_; }
  size_t alignment() const { return alignment_; }
  size_t mapping_size() const;

 private:
  size_t alignment_;
  size_t end_ = 0;
  std::vector<Block> blocks_;
};

// False once fastclone's mappings would crowd out those that the rest of the process needs.
bool can_spare_mapping();

// Takes over a mapping of a file and returns an owner for each block in it.
std::vector<c10::DataPtr> carve(char* mapping, const Blocks& blocks);

struct Allocation {
  std::vector<c10::DataPtr> blocks;
  // The new, untouched mapping that holds some of the blocks, if there is one.
  char* fresh = nullptr;
  size_t fresh_size = 0;
};

// The memory of one copy: kept pages first, then a fresh mapping or the ordinary allocator.
Allocation allocate_blocks(const Blocks& wanted);

// Takes memory from the ordinary allocator. If that fails, it gives back the kept pages and tries
// again.
c10::DataPtr allocate_ordinary(size_t nbytes);

// Most of a large copy's time is the kernel zeroing fresh pages. So once copies repeat, one copy's
// worth of freed pages is kept, until FASTCLONE_KEEP_SECONDS pass without a copy.
size_t kept_bytes();
void give_back_kept_pages();

// While a OneCopy lives, this thread's batches count as one copy. Otherwise each batch counts as a
// copy of its own.
struct OneCopy {
  OneCopy();
  OneCopy(const OneCopy&) = delete;
  ~OneCopy();
};

}  // namespace fastclone
