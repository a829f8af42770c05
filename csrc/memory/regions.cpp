#include "regions.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "system.h"

namespace fastclone {
namespace {

char* page_below(char* address) {
  return address - reinterpret_cast<uintptr_t>(address) % os::page_size();
}

char* page_above(char* address) { return page_below(address + os::page_size() - 1); }

}  // namespace

void Regions::add(char* mapping, const Blocks& blocks, size_t copy_size) {
  try {
    Ranges added;
    for (const Block& block : blocks.all()) {
      const Range range{round_up(block.nbytes, blocks.alignment()), copy_size};
      added.emplace_hint(added.end(), mapping + block.offset, range);
    }
    mappings_.emplace(mapping, Mapping{blocks.mapping_size()});
    live_.merge(added);
  } catch (...) {
    os::unmap(mapping, blocks.mapping_size());
    throw;
  }
}

char* Regions::reuse(size_t nbytes, size_t copy_size) {
  // Blocks that are still live may have cut the kept pages into thousands of ranges.
  constexpr size_t kMostTries = 32;
  auto range = kept_.lower_bound(cursor_);
  for (size_t tries = 0; tries < std::min(kMostTries, kept_.size()); ++tries, ++range) {
    if (range == kept_.end()) range = kept_.begin();
    if (range->second.nbytes < nbytes) continue;
    char* block = range->first;
    live_.emplace(block, Range{nbytes, copy_size});
    auto rest = kept_.extract(range);
    cursor_ = rest.key() += nbytes;
    if ((rest.mapped().nbytes -= nbytes) > 0) kept_.insert(std::move(rest));
    kept_bytes_ -= nbytes;
    return block;
  }
  return nullptr;
}

size_t Regions::free(char* block, size_t allowance) noexcept {
  auto range = live_.extract(block);
  const auto [nbytes, copy_size] = range.mapped();
  if (copy_size && kept_bytes_ + nbytes <= allowance) {
    keep(std::move(range), std::prev(mappings_.upper_bound(block)));
  } else {
    discard(block, nbytes);
  }
  return copy_size;
}

void Regions::keep(Ranges::node_type freed, Mappings::iterator mapping) {
  char *begin = mapping->first, *end = begin + mapping->second.nbytes;
  kept_bytes_ += freed.mapped().nbytes;
  const auto join_next = [&](Ranges::iterator range) {
    const auto next = std::next(range);
    if (next == kept_.end() || next->first != range->first + range->second.nbytes) return;
    if (next->first == begin || next->first == end) return;
    range->second.nbytes += next->second.nbytes;
    kept_.erase(next);
  };
  const auto range = kept_.insert(std::move(freed)).position;
  join_next(range);
  if (range != kept_.begin()) join_next(std::prev(range));
  // Offering part of a huge page to the kernel would split it, so the offer waits until the whole
  // mapping is free.
  if (overlaps(live_, begin, end)) {
    all_offered_ = false;
  } else {
    os::offer_back(begin, end - begin);
  }
}

void Regions::offer_kept() noexcept {
  if (std::exchange(all_offered_, true)) return;
  for (const auto& [start, range] : kept_) {
    char *begin = page_above(start), *end = page_below(start + range.nbytes);
    if (begin < end) os::offer_back(begin, end - begin);
  }
}

void Regions::release_kept() noexcept {
  while (!kept_.empty()) {
    const auto range = kept_.extract(kept_.begin());
    discard(range.key(), range.mapped().nbytes);
  }
  kept_bytes_ = 0;
}

bool Regions::overlaps(const Ranges& ranges, char* begin, char* end) {
  const auto after = ranges.lower_bound(end);
  return after != ranges.begin() &&
         std::prev(after)->first + std::prev(after)->second.nbytes > begin;
}

bool Regions::is_used(char* begin, char* end) const {
  return overlaps(live_, begin, end) || overlaps(kept_, begin, end);
}

void Regions::discard(char* start, size_t nbytes) {
  const auto found = std::prev(mappings_.upper_bound(start));
  auto& [first, mapping] = *found;
  if (!is_used(first, first + mapping.nbytes)) {
    os::unmap(first, mapping.nbytes);
    mappings_.erase(found);
    return;
  }
  if (!std::exchange(mapping.has_holes, true)) os::forbid_huge_pages(first, mapping.nbytes);
  char *begin = page_below(start), *end = page_above(start + nbytes);
  if (is_used(begin, begin + os::page_size())) begin += os::page_size();
  if (begin < end && is_used(end - os::page_size(), end)) end -= os::page_size();
  if (begin < end) os::discard(begin, end - begin);
}

}  // namespace fastclone
