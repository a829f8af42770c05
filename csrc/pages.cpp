#include "pages.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "system.h"

namespace fastclone {
namespace {

class Region {
 public:
  Region(char* start, const Blocks& blocks)
      : start_(start),
        size_(blocks.mapping_size()),
        blocks_(blocks.all()),
        alive_(blocks_.size(), true),
        survivors_(blocks_.size()) {}

  // Returns whether that was the last block, in which case the mapping is gone.
  bool release(const char* data) {
    if (--survivors_ == 0) {
      os::unmap(start_, size_);
      return true;
    }
    if (survivors_ + 1 == blocks_.size()) os::forbid_huge_pages(start_, size_);
    const auto block = std::partition_point(blocks_.begin(), blocks_.end(),
                                            [&](Block b) { return start_ + b.offset < data; });
    const size_t index = block - blocks_.begin();
    alive_[index] = false;
    const size_t from = first_free_page(index), to = end_of_free_pages(index);
    if (from < to) os::discard(start_ + from, to - from);
    return false;
  }

 private:
  size_t end_of(size_t index) const { return blocks_[index].offset + blocks_[index].nbytes; }

  size_t first_free_page(size_t index) const {
    const size_t page = blocks_[index].offset / os::page_size() * os::page_size();
    while (index > 0 && end_of(--index) > page) {
      if (alive_[index]) return page + os::page_size();
    }
    return page;
  }

  size_t end_of_free_pages(size_t index) const {
    const size_t end = round_up(end_of(index), os::page_size());
    while (++index < blocks_.size() && blocks_[index].offset < end) {
      if (alive_[index]) return end - os::page_size();
    }
    return end;
  }

  char* start_;
  size_t size_;
  std::vector<Block> blocks_;
  std::vector<bool> alive_;
  size_t survivors_;
};

// torch can only clone a storage lazily if its deleter's context is the data pointer itself, so
// the deleter finds its region by address.
struct RegionTable {
  std::mutex mutex;
  std::map<const char*, Region> by_start;
};

// Never destroyed: storages may die after static destructors have run.
RegionTable& regions = *[] {
  auto* table = new RegionTable;
  os::around_fork([] { regions.mutex.lock(); }, [] { regions.mutex.unlock(); });
  return table;
}();

void release_block(void* data) {
  c10::profiledCPUMemoryReporter().Delete(data);
  const std::lock_guard<std::mutex> lock(regions.mutex);
  const auto region = std::prev(regions.by_start.upper_bound(static_cast<char*>(data)));
  if (region->second.release(static_cast<char*>(data))) regions.by_start.erase(region);
}

}  // namespace

Block Blocks::append(size_t nbytes) {
  blocks_.push_back({round_up(end_, alignment_), nbytes});
  end_ = blocks_.back().offset + nbytes;
  return blocks_.back();
}

size_t Blocks::mapping_size() const { return round_up(end_, os::page_size()); }

bool can_spare_mapping() {
  const std::lock_guard<std::mutex> lock(regions.mutex);
  return regions.by_start.size() < os::mapping_limit() / 2;
}

std::vector<c10::DataPtr> carve(char* mapping, const Blocks& blocks) {
  std::vector<c10::DataPtr> owners;
  try {
    owners.reserve(blocks.all().size());
    const std::lock_guard<std::mutex> lock(regions.mutex);
    regions.by_start.try_emplace(mapping, mapping, blocks);
  } catch (...) {
    os::unmap(mapping, blocks.mapping_size());
    throw;
  }
  // Every block gets its owner before anything else can throw.
  for (const Block& block : blocks.all()) {
    char* data = mapping + block.offset;
    owners.emplace_back(data, data, release_block, c10::Device(c10::kCPU));
  }
  for (const Block& block : blocks.all()) {
    c10::profiledCPUMemoryReporter().New(mapping + block.offset, block.nbytes);
  }
  return owners;
}

}  // namespace fastclone
