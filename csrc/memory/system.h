// Every call that only Linux has. Elsewhere, and with FASTCLONE_PORTABLE defined, each one reports
// that it is unavailable and its caller uses torch's allocator instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

namespace fastclone::os {

size_t page_size();

// The kernel's transparent huge page mode for this process.
std::string huge_pages();

// How many mappings a process may hold.
size_t mapping_limit();

// How much of a fresh mapping one thread should fault in at a time. It is a whole number of the
// mapping's pages, huge or not: two threads that fault one page at once would each zero one.
size_t stride_of(size_t nbytes);

// Untouched memory, aligned to its stride, and advised for huge pages if they suit its size. Null
// on failure.
char* map_fresh(size_t nbytes);
void unmap(char* start, size_t nbytes);

// Faults a range in with one call, where small pages would take a fault each.
void populate(char* start, size_t nbytes);

// Returns a range's memory to the system without punching a hole in its mapping.
void discard(char* start, size_t nbytes);

// Lets the kernel take a range's pages if it needs them. A write keeps a page.
void offer_back(char* start, size_t nbytes);

// Stops the kernel from refilling discarded pages to make a huge page around a live block.
void forbid_huge_pages(char* start, size_t nbytes);

// The lowest address of the calling thread's stack, or 0 if it is unknown.
uintptr_t end_of_thread_stack();

// True in a process that was forked and has not called exec, even if the fork came before this
// module was loaded.
bool is_forked_child();
void around_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

// Runs `function` on a detached thread that takes no signals. False if no thread can be started.
bool run_detached(void (*function)());

// A file in memory that is written once, sealed, and then mapped copy-on-write.
// All but map_private throw std::system_error, the constructor also if no descriptor can be spared.
class SealedFile {
 public:
  explicit SealedFile(size_t nbytes);
  SealedFile(const SealedFile&) = delete;
  SealedFile& operator=(const SealedFile&) = delete;
  ~SealedFile();

  // The returned mapping must be released before the file is sealed.
  std::shared_ptr<char> map_for_writing(size_t nbytes);
  void seal();
  char* map_private(size_t nbytes) const;

 private:
  bool is_open() const;

  int descriptor_ = -1;
  // The file's device and inode.
  std::pair<uint64_t, uint64_t> identity_;
};

}  // namespace fastclone::os
