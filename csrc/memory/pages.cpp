#include "pages.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "regions.h"
#include "system.h"

namespace fastclone {
namespace {

// Less than this is cheaper from the ordinary allocator than from a mapping.
constexpr size_t kSmallestMapping = size_t{4} << 20;
constexpr auto kTick = std::chrono::milliseconds(100);

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double seconds_to_keep() {
  const char* text = std::getenv("FASTCLONE_KEEP_SECONDS");
  if (!text || !*text) return 10;
  char* end = nullptr;
  const double seconds = std::strtod(text, &end);
  TORCH_CHECK_VALUE(!*end && seconds >= 0,
                    "FASTCLONE_KEEP_SECONDS must be 0 or a number of seconds, not '", text, "'");
  return seconds;
}

// How many scopes are open on this thread, and whether the outermost has had a repeated batch.
thread_local size_t open_scopes = 0;
thread_local bool scope_repeats = false;

// Decides how much to keep. A copy repeats if one of about its size has lately been freed.
class RecentCopies {
 public:
  size_t allowance() const { return *std::max_element(repeated_.begin(), repeated_.end()); }
  double seconds_since_copy() const { return seconds_now() - last_copy_; }
  bool is_over() const { return seconds_since_copy() >= keep_seconds_; }
  bool is_steady() const { return repeated_[0] == repeated_[1] && repeated_[0] == allowance(); }

  void note_copy(size_t nbytes, double keep_seconds) {
    keep_seconds_ = keep_seconds;
    if (is_over()) freed_ = {}, repeated_ = {};
    last_copy_ = seconds_now();
    const auto is_like = [&](size_t freed) { return freed < 2 * nbytes && nbytes < 2 * freed; };
    if (std::none_of(freed_.begin(), freed_.end(), is_like)) return;
    // Three, as a loop may copy an actor and two critics in turn.
    if (!std::exchange(scope_repeats, open_scopes > 0)) repeated_ = {0, repeated_[0], repeated_[1]};
    repeated_[0] += nbytes;
  }

  void note_freed(size_t copy_size) {
    if (!copy_size || std::find(freed_.begin(), freed_.end(), copy_size) != freed_.end()) return;
    std::rotate(freed_.begin(), freed_.end() - 1, freed_.end());
    freed_[0] = copy_size;
  }

 private:
  std::array<size_t, 4> freed_{};
  std::array<size_t, 3> repeated_{};
  double last_copy_ = 0, keep_seconds_ = 0;
};

struct Pool {
  std::mutex mutex;
  Regions regions;
  RecentCopies recent;
  bool has_timer = false;

  void forget() {
    regions.release_kept();
    recent = {};
  }
};

// Never destroyed: storages may die, and the timer may wake, after static destructors have run.
Pool& pool = *new Pool;

[[maybe_unused]] const bool follows_forks = [] {
  os::around_fork([] { pool.mutex.lock(); }, [] { pool.mutex.unlock(); },
                  [] {
                    pool.forget();
                    pool.has_timer = false;
                    pool.mutex.unlock();
                  });
  return true;
}();

// The timer thread, which gives kept pages back once copies stop. It runs only while pages are
// kept.
void release_when_idle() {
  for (;;) {
    std::this_thread::sleep_for(kTick);
    const std::lock_guard<std::mutex> lock(pool.mutex);
    if (pool.recent.is_over()) pool.forget();
    if (pool.recent.seconds_since_copy() > 0.5) pool.regions.offer_kept();
    if (pool.regions.kept_bytes() == 0) return void(pool.has_timer = false);
  }
}

// torch can only clone a storage lazily if its deleter's context is the data pointer itself, so
// the deleter finds its block by address.
void release_block(void* data) {
  c10::profiledCPUMemoryReporter().Delete(data);
  const std::lock_guard<std::mutex> lock(pool.mutex);
  const size_t allowance = pool.recent.is_over() ? 0 : pool.recent.allowance();
  pool.recent.note_freed(pool.regions.free(static_cast<char*>(data), allowance));
  if (pool.regions.kept_bytes() > 0 && !pool.has_timer) {
    pool.has_timer = os::run_detached(release_when_idle);
    if (!pool.has_timer) pool.forget();
  }
}

c10::DataPtr owner_of(char* block) { return {block, block, release_block, c10::Device(c10::kCPU)}; }

void report(const c10::DataPtr& block, size_t nbytes) {
  c10::profiledCPUMemoryReporter().New(block.get(), nbytes);
}

std::vector<c10::DataPtr> carve(char* mapping, const Blocks& blocks, size_t copy_size) {
  std::vector<c10::DataPtr> owners;
  try {
    owners.reserve(blocks.all().size());
  } catch (...) {
    os::unmap(mapping, blocks.mapping_size());
    throw;
  }
  {
    const std::lock_guard<std::mutex> lock(pool.mutex);
    pool.regions.add(mapping, blocks, copy_size);
  }
  // Every block gets its owner before anything else can throw.
  for (const Block& block : blocks.all()) owners.push_back(owner_of(mapping + block.offset));
  for (size_t i = 0; i < owners.size(); ++i) report(owners[i], blocks.all()[i].nbytes);
  return owners;
}

// Fills in the blocks that kept pages have room for, and returns the others.
Blocks reuse_kept(const Blocks& wanted, std::vector<c10::DataPtr>& blocks) {
  const double keep_seconds = seconds_to_keep();
  Blocks rest(wanted.alignment());
  const std::lock_guard<std::mutex> lock(pool.mutex);
  pool.recent.note_copy(wanted.mapping_size(), keep_seconds);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const size_t nbytes = wanted.all()[i].nbytes;
    char* block = pool.regions.reuse(round_up(nbytes, wanted.alignment()), wanted.mapping_size());
    block ? void(blocks[i] = owner_of(block)) : void(rest.append(nbytes));
  }
  // There were enough kept pages, but cut to fit other copies. A loop that reused only some of them
  // would pass the same ill-fitting ranges on for ever, so all are released.
  if (pool.recent.is_steady() &&
      std::min(rest.mapping_size(), pool.regions.kept_bytes()) >= kSmallestMapping) {
    for (c10::DataPtr& block : blocks) {
      if (block) pool.regions.free(static_cast<char*>(block.release_context()), /*allowance=*/0);
      block.clear();
    }
    pool.regions.release_kept();
    return wanted;
  }
  // Kept pages that did not fit must not pile up beside the new memory that takes their place.
  if (rest.mapping_size() >= kSmallestMapping ||
      pool.regions.kept_bytes() > pool.recent.allowance()) {
    pool.regions.release_kept();
  }
  return rest;
}

// Under a limit on address space, the first allocation to fail may be a TensorImpl or one of the
// copy's tables, which cannot be retried. So kept pages are given back while there is still room.
void leave_headroom(size_t allocated) {
  constexpr size_t kHeadroom = size_t{64} << 20, kBetweenLooks = size_t{1} << 20, kRecords = 512;
  thread_local size_t since_look = 0;
  if ((since_look += allocated + kRecords) < kBetweenLooks) return;
  since_look = 0;
  if (kept_bytes() == 0) return;
  char* room = os::map_fresh(kHeadroom);
  room ? os::unmap(room, kHeadroom) : give_back_kept_pages();
}

}  // namespace

OneCopy::OneCopy() { ++open_scopes; }

OneCopy::~OneCopy() {
  if (--open_scopes == 0) scope_repeats = false;
}

Block Blocks::append(size_t nbytes) {
  blocks_.push_back({round_up(end_, alignment_), nbytes});
  end_ = blocks_.back().offset + nbytes;
  return blocks_.back();
}

size_t Blocks::mapping_size() const { return round_up(end_, os::page_size()); }

bool can_spare_mapping() {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  return pool.regions.count() < os::mapping_limit() / 2;
}

std::vector<c10::DataPtr> carve(char* mapping, const Blocks& blocks) {
  return carve(mapping, blocks, /*copy_size=*/0);
}

Allocation allocate_blocks(const Blocks& wanted) {
  Allocation result{std::vector<c10::DataPtr>(wanted.all().size())};
  std::vector<c10::DataPtr> carved;
  if (wanted.mapping_size() >= kSmallestMapping) {
    const Blocks rest = reuse_kept(wanted, result.blocks);
    const size_t nbytes = rest.mapping_size();
    if (nbytes >= kSmallestMapping && can_spare_mapping() &&
        (result.fresh = os::map_fresh(nbytes))) {
      result.fresh_size = nbytes;
      carved = carve(result.fresh, rest, wanted.mapping_size());
    }
  }
  auto next = carved.begin();
  for (size_t i = 0; i < result.blocks.size(); ++i) {
    c10::DataPtr& block = result.blocks[i];
    if (block) {
      report(block, wanted.all()[i].nbytes);
    } else {
      block = next != carved.end() ? std::move(*next++) : allocate_ordinary(wanted.all()[i].nbytes);
    }
  }
  return result;
}

c10::DataPtr allocate_ordinary(size_t nbytes) {
  leave_headroom(nbytes);
  try {
    return c10::GetCPUAllocator()->allocate(nbytes);
  } catch (const std::exception&) {
    if (kept_bytes() == 0) throw;
  }
  give_back_kept_pages();
  return c10::GetCPUAllocator()->allocate(nbytes);
}

size_t kept_bytes() {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  return pool.regions.kept_bytes();
}

void give_back_kept_pages() {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  pool.forget();
}

}  // namespace fastclone
