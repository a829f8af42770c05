#include "system.h"

#include <pthread.h>

#include <system_error>

namespace fastclone::os {

constexpr size_t kLeastStride = size_t{2} << 20;

// Defined even with FASTCLONE_PORTABLE, since a walk that did not know the stack's end could
// overrun a small stack.
uintptr_t end_of_thread_stack() {
#if defined(__linux__)
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return 0;
  void* lowest = nullptr;
  size_t nbytes = 0;
  pthread_attr_getstack(&attributes, &lowest, &nbytes);
  pthread_attr_destroy(&attributes);
  return reinterpret_cast<uintptr_t>(lowest);
#elif defined(__APPLE__)
  const pthread_t self = pthread_self();
  return reinterpret_cast<uintptr_t>(pthread_get_stackaddr_np(self)) -
         pthread_get_stacksize_np(self);
#else
  return 0;
#endif
}

}  // namespace fastclone::os

#if defined(__linux__) && !defined(FASTCLONE_PORTABLE)

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdio>

namespace fastclone::os {
namespace {

// Spelled out because C libraries older than the kernel do not define them.
constexpr int kPopulateWrite = 23;
constexpr unsigned kCloseOnExecAndSealable = 1 | 2;
constexpr int kAddSeals = 1033;
constexpr int kAllSeals = 1 | 2 | 4 | 8;
constexpr unsigned kForkedWithoutExec = 0x40;

std::string first_line(const char* path) {
  char line[512] = "";
  if (FILE* file = std::fopen(path, "re")) {
    if (!std::fgets(line, sizeof line, file)) line[0] = '\0';
    std::fclose(file);
  }
  return line;
}

size_t number_in(const char* path, size_t otherwise) {
  const size_t number = std::strtoul(first_line(path).c_str(), nullptr, 10);
  return number ? number : otherwise;
}

[[noreturn]] void fail(const char* call, int code = errno) {
  throw std::system_error(code, std::generic_category(), call);
}

bool kernel_says_forked() {
  const std::string stat = first_line("/proc/self/stat");
  const size_t name_end = stat.rfind(')');
  unsigned flags = 0;
  return name_end != std::string::npos &&
         std::sscanf(stat.c_str() + name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         (flags & kForkedWithoutExec);
}

rlim_t soft_limit(int resource) {
  rlimit limit{};
  return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

// The file's device and inode, or zeros if the descriptor is closed.
std::pair<uint64_t, uint64_t> identity_of(int descriptor) {
  struct stat status{};
  fstat(descriptor, &status);
  return {status.st_dev, status.st_ino};
}

// A forked child inherits the files along with their count.
std::atomic<size_t> sealed_files{0};

const pid_t unforked_process = kernel_says_forked() ? 0 : getpid();
const size_t page_bytes = sysconf(_SC_PAGESIZE);
// Where /sys is hidden, the default is the memory that one page of page table entries maps.
const size_t huge_page_bytes = number_in("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size",
                                         page_bytes / sizeof(uint64_t) * page_bytes);
const size_t most_mappings = number_in("/proc/sys/vm/max_map_count", 65530);

// On Arm a huge page can be 32 or 512 MiB. A few of those would leave threads idle, and each is
// freed only as a whole or under memory pressure.
bool suits_huge_pages(size_t nbytes) {
  constexpr size_t kFewestPages = 64;
  return huge_page_bytes <= std::max(kLeastStride, nbytes / kFewestPages);
}

}  // namespace

size_t page_size() { return page_bytes; }

std::string huge_pages() {
  if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1) return "never";
  const std::string modes = first_line("/sys/kernel/mm/transparent_hugepage/enabled");
  const size_t open = modes.find('['), close = modes.find(']');
  return close == std::string::npos ? "unavailable" : modes.substr(open + 1, close - open - 1);
}

size_t mapping_limit() { return most_mappings; }

size_t stride_of(size_t nbytes) {
  return std::max(kLeastStride, suits_huge_pages(nbytes) ? huge_page_bytes : page_bytes);
}

char* map_fresh(size_t nbytes) {
  const size_t stride = stride_of(nbytes);
  void* mapped =
      mmap(nullptr, nbytes + stride, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % stride;
  char* start = static_cast<char*>(mapped) + lead;
  if (lead) munmap(mapped, lead);
  munmap(start + nbytes, stride - lead);
  madvise(start, nbytes, suits_huge_pages(nbytes) ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return start;
}

void unmap(char* start, size_t nbytes) {
  // Unmapping fails if it would split a merged mapping when none is left to spend.
  if (munmap(start, nbytes) != 0) discard(start, nbytes);
}

void populate(char* start, size_t nbytes) { madvise(start, nbytes, kPopulateWrite); }

void discard(char* start, size_t nbytes) { madvise(start, nbytes, MADV_DONTNEED); }

void offer_back(char* start, size_t nbytes) { madvise(start, nbytes, MADV_FREE); }

void forbid_huge_pages(char* start, size_t nbytes) { madvise(start, nbytes, MADV_NOHUGEPAGE); }

bool is_forked_child() { return getpid() != unforked_process; }

void around_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  pthread_atfork(before, in_parent, in_child);
}

bool run_detached(void (*function)()) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  const auto run = [](void* f) -> void* { return reinterpret_cast<void (*)()>(f)(), nullptr; };
  const bool started =
      pthread_create(&thread, nullptr, run, reinterpret_cast<void*>(function)) == 0;
  if (started) pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return started;
}

SealedFile::SealedFile(size_t nbytes) {
  // Growing a file past this limit sends a signal that kills by default.
  if (nbytes > soft_limit(RLIMIT_FSIZE)) fail("ftruncate", EFBIG);
  descriptor_ = static_cast<int>(syscall(SYS_memfd_create, "fastclone", kCloseOnExecAndSealable));
  if (descriptor_ < 0) fail("memfd_create");
  // Sealed files take at most an eighth of the descriptors, and none of the last quarter: a new
  // descriptor has the lowest free number, so all below it are in use.
  const rlim_t limit = soft_limit(RLIMIT_NOFILE);
  const bool is_spare =
      ++sealed_files <= limit / 8 && static_cast<rlim_t>(descriptor_) < limit - limit / 4;
  if (!is_spare || ftruncate(descriptor_, static_cast<off_t>(nbytes)) != 0) {
    const int code = is_spare ? errno : EMFILE;
    close(descriptor_);
    --sealed_files;
    fail(is_spare ? "ftruncate" : "memfd_create", code);
  }
  identity_ = identity_of(descriptor_);
}

SealedFile::~SealedFile() {
  if (is_open()) close(descriptor_);
  --sealed_files;
}

// A daemon closes all the descriptors that it inherits, and this number may then go to another
// file.
bool SealedFile::is_open() const { return identity_of(descriptor_) == identity_; }

std::shared_ptr<char> SealedFile::map_for_writing(size_t nbytes) {
  // The pages are reserved first, since a page refused during the write would raise SIGBUS. An
  // interrupted fallocate gives back all that it has taken, so each call is small enough to end
  // between two signals.
  constexpr size_t kStep = size_t{2} << 20;
  for (size_t at = 0; at < nbytes; at += kStep) {
    const auto length = static_cast<off_t>(std::min(kStep, nbytes - at));
    while (fallocate(descriptor_, 0, static_cast<off_t>(at), length) != 0) {
      if (errno != EINTR) fail("fallocate");
    }
  }
  void* mapped = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (mapped == MAP_FAILED) fail("mmap");
  // A forked child that inherited this mapping would keep the file from being sealed.
  madvise(mapped, nbytes, MADV_DONTFORK);
  return {static_cast<char*>(mapped), [nbytes](char* start) { munmap(start, nbytes); }};
}

void SealedFile::seal() {
  if (fcntl(descriptor_, kAddSeals, kAllSeals) != 0) fail("fcntl");
}

char* SealedFile::map_private(size_t nbytes) const {
  if (!is_open()) return nullptr;
  void* mapped =
      mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor_, 0);
  return mapped == MAP_FAILED ? nullptr : static_cast<char*>(mapped);
}

}  // namespace fastclone::os

#else

namespace fastclone::os {

// Nothing is mapped here, so nothing needs whole pages.
size_t page_size() { return 1; }
std::string huge_pages() { return "unavailable"; }
size_t mapping_limit() { return 0; }
size_t stride_of(size_t) { return kLeastStride; }
char* map_fresh(size_t) { return nullptr; }
void unmap(char*, size_t) {}
void populate(char*, size_t) {}
void discard(char*, size_t) {}
void forbid_huge_pages(char*, size_t) {}
void around_fork(void (*)(), void (*)(), void (*)()) {}
bool run_detached(void (*)()) { return false; }
void offer_back(char*, size_t) {}

// A fork cannot be detected here. True avoids OpenMP's pool, which could hang in a child.
bool is_forked_child() { return true; }

SealedFile::SealedFile(size_t) {
  throw std::system_error(std::make_error_code(std::errc::not_supported), "memfd_create");
}
SealedFile::~SealedFile() { static_cast<void>(descriptor_); }
std::shared_ptr<char> SealedFile::map_for_writing(size_t) { return nullptr; }
void SealedFile::seal() {}
char* SealedFile::map_private(size_t) const { return nullptr; }

}  // namespace fastclone::os

#endif
