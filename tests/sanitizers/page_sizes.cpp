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

#include "batch.h"
#include "system.h"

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
  std::vector<Advice> found;
  std::copy_if(log.begin(), log.end(), std::back_inserter(found),
               [&](Advice advice) { return advice.kind == kind; });
  return found;
}

bool is_aligned(const void* address, size_t step) {
  return reinterpret_cast<uintptr_t>(address) % step == 0;
}

// Prints the advice that a mapping gets, and the size of its tasks.
void describe_mapping(size_t nbytes) {
  log.clear();
  char* start = fastclone::os::map_fresh(nbytes);
  const size_t stride = fastclone::os::stride_of(nbytes);
  TORCH_CHECK(start && is_aligned(start, stride) && log.size() == 1);
  TORCH_CHECK(log[0].start == start && log[0].nbytes == nbytes);
  TORCH_CHECK(log[0].kind == MADV_HUGEPAGE || log[0].kind == MADV_NOHUGEPAGE);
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
  for (size_t i = 0; i < copies.size(); ++i) TORCH_CHECK(copies[i].equal(i % 2 ? small : large));
  const Advice mapping = log.front();
  const std::vector<Advice> tasks = advice_of(kPopulate);
  size_t populated = 0;
  for (const Advice& task : tasks) populated += task.nbytes;
  TORCH_CHECK(populated == mapping.nbytes);

  const at::Tensor survivor = copies[63];
  copies.clear();
  size_t held = mapping.nbytes;
  for (const Advice& freed : advice_of(MADV_DONTNEED)) held -= freed.nbytes;
  TORCH_CHECK(survivor.equal(small) && held < small.nbytes() + 2 * page_size());
  for (const Advice& advice : log) {
    TORCH_CHECK(is_aligned(advice.start, page_size()) && advice.nbytes % page_size() == 0);
  }
  std::printf("%zu tasks\n", tasks.size());
}

void describe() {
  describe_mapping(64 * kMiB);
  describe_mapping(2048 * kMiB);
  describe_batch();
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
