// Asks for memory ahead of its use, in loops that chase pointers over thousands of small objects.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastclone {

constexpr size_t kCacheLine = 64;

// How many items ahead such a loop asks for the last link of a chain. It asks for the link before
// that twice as far ahead.
constexpr size_t kLookAhead = 4;

// A prefetch is only a hint, so the bytes need not exist. They need not start on a cache line
// either, so one more line is fetched.
inline void prefetch(const void* start, size_t nbytes, ptrdiff_t offset = 0) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(start) + offset;
  for (size_t done = 0; done <= nbytes; done += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + done));
    // GCC takes a function that only prefetches for one with no effect, and drops calls to it.
    asm volatile("");
  }
}

// For a loop that streams through memory: fetches the bytes `distance` ahead into the L2 cache.
inline void fetch_ahead(const void* start, size_t nbytes, size_t distance) {
  for (size_t done = 0; done < nbytes; done += kCacheLine) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(start) + done + distance;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), /*rw=*/0, /*locality=*/2);
  }
}

template <typename T>
void prefetch(const T* object) {
  prefetch(object, sizeof(T));
}

}  // namespace fastclone
