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

// Blocks in address order. None is empty.
class Blocks {
 public:
  explicit Blocks(size_t alignment) : alignment_(alignment) {}

  Block append(size_t nbytes);
  const std::vector<Block>& all() const { return blocks_; }
  size_t mapping_size() const;

 private:
  size_t alignment_;
  size_t end_ = 0;
  std::vector<Block> blocks_;
};

// False once our mappings would crowd out those that the rest of the process needs.
bool can_spare_mapping();

// Takes over a mapping and returns an owner for each block in it.
std::vector<c10::DataPtr> carve(char* mapping, const Blocks& blocks);

}  // namespace fastclone
