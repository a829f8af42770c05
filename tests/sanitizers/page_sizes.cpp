// Runs the core on the page sizes that PAGE_BYTES and HUGE_PAGE_BYTES name. The linker's --wrap
// sends its system calls here. With no HUGE_PAGE_BYTES, the kernel does not publish that size.
#include <ATen/ops/arange.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string_view>

#include "expect.h"
#include "memory/pages.h"
#include "memory/system.h"
#include "ops/batch.h"

namespace simulated {

constexpr size_t kMiB = size_t{1} << 20;
constexpr int kPopulate = 23;

struct Advice {
  char* start;
  size_t nbytes;
  int kind;
};

std::mutex log_mutex;
std::vector<Advice> log;

size_t number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text ? std::strtoul(text, nullptr, 10) : 0;
}

size_t page_size() { return number_in("PAGE_BYTES"); }

std::vector<Advice> advice_of(int kind) {
  const std::lock_guard<std::mutex> lock(log_mutex);
  std::vector<Advice> found;
  std::copy_if(log.begin(), log.end(), std::back_inserter(found),
               [&](Advice advice) { return advice.kind == kind; });
  return found;
}

bool is_aligned(const void* address, size_t step) {
  return reinterpret_cast<uintptr_t>(address) % step == 0;
}

void expect_whole_pages() {
  for (const Advice& advice : log) {
    EXPECT(is_aligned(advice.start, page_size()) && advice.nbytes % page_size() == 0);
  }
}

// Prints the advice that a mapping gets, and the size of its tasks.
void describe_mapping(size_t nbytes) {
  log.clear();
  char* start = fastclone::os::map_fresh(nbytes);
  const size_t stride = fastclone::os::stride_of(nbytes);
  EXPECT(start && is_aligned(start, stride) && log.size() == 1);
  EXPECT(log[0].start == start && log[0].nbytes == nbytes);
  EXPECT(log[0].kind == MADV_HUGEPAGE || log[0].kind == MADV_NOHUGEPAGE);
  std::printf("%s %zu, ", log[0].kind == MADV_HUGEPAGE ? "huge" : "base", stride / kMiB);
  fastclone::os::unmap(start, nbytes);
}

// Copies a little over 256 MiB, prints in how many tasks, and frees all but one small storage.
void describe_batch() {
  log.clear();
  const at::Tensor large = at::arange(1'048'577, at::kFloat), small = at::arange(5000, at::kFloat);
  std::vector<at::Tensor> copies;
  {
    fastclone::Batch batch;
    for (int i = 0; i < 64; ++i) {
      copies.push_back(batch.add(large));
      copies.push_back(batch.add(small));
    }
    batch.allocate();
    batch.fill();
  }
  for (size_t i = 0; i < copies.size(); ++i) EXPECT(copies[i].equal(i % 2 ? small : large));
  const Advice mapping = log.front();
  const std::vector<Advice> tasks = advice_of(kPopulate);
  size_t populated = 0;
  for (const Advice& task : tasks) populated += task.nbytes;
  EXPECT(populated == mapping.nbytes);

  const at::Tensor survivor = copies[63];
  copies.clear();
  size_t held = mapping.nbytes;
  for (const Advice& freed : advice_of(MADV_DONTNEED)) held -= freed.nbytes;
  EXPECT(survivor.equal(small) && held < small.nbytes() + 2 * page_size());
  expect_whole_pages();
  std::printf("%zu tasks\n", tasks.size());
}

// A loop's pages are offered and given back in whole pages, and never a survivor's.
void check_kept_pages() {
  const std::vector<at::Tensor> sources{at::arange(600'001, at::kFloat),
                                        at::arange(5000, at::kFloat),
                                        at::arange(700'001, at::kFloat)};
  fastclone::give_back_kept_pages();
  log.clear();
  for (int turn = 0; turn < 2; ++turn) fastclone::clone_tensors(sources);
  const at::Tensor survivor = fastclone::clone_tensors(sources)[1];
  EXPECT(fastclone::kept_bytes() >= sources[0].nbytes() + sources[2].nbytes());
  // One offer for the whole mapping, then one for each side of the survivor.
  while (advice_of(MADV_FREE).size() < 3) usleep(10'000);
  const char* start = static_cast<const char*>(survivor.const_data_ptr());
  const std::vector<Advice> offers = advice_of(MADV_FREE);
  EXPECT(offers[1].start + offers[1].nbytes <= start &&
         start + survivor.nbytes() <= offers[2].start);
  fastclone::give_back_kept_pages();
  EXPECT(survivor.equal(sources[1]));
  expect_whole_pages();
}

void describe() {
  describe_mapping(64 * kMiB);
  describe_mapping(2048 * kMiB);
  describe_batch();
  check_kept_pages();
}

}  // namespace simulated

extern "C" {

long __real_sysconf(int name);
FILE* __real_fopen(const char* path, const char* mode);
int __real_madvise(void* start, size_t nbytes, int kind);

long __wrap_sysconf(int name) {
  const bool is_simulated = name == _SC_PAGESIZE && simulated::page_size();
  return is_simulated ? static_cast<long>(simulated::page_size()) : __real_sysconf(name);
}

FILE* __wrap_fopen(const char* path, const char* mode) {
  if (!simulated::page_size() || !std::string_view(path).ends_with("/hpage_pmd_size")) {
    return __real_fopen(path, mode);
  }
  char* size = std::getenv("HUGE_PAGE_BYTES");
  return size ? fmemopen(size, std::strlen(size), "r") : nullptr;
}

int __wrap_madvise(void* start, size_t nbytes, int kind) {
  if (simulated::page_size()) {
    const std::lock_guard<std::mutex> lock(simulated::log_mutex);
    simulated::log.push_back({static_cast<char*>(start), nbytes, kind});
  }
  return __real_madvise(start, nbytes, kind);
}
}
