// Copies one block into fresh pages as fast as this machine can. Built with -march=native.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23  // Kernels before 5.14 refuse it, and fault as usual.
#endif

// A thread takes a whole huge page, so no two wait on one fault. Pieces stay under the size
// at which memcpy changes method: the kernel's zeroing has just left the target in cache.
enum { HUGE_PAGE = 2 << 20, PIECE = 128 << 10 };
enum method { MEMCPY, VECTOR, PREFETCH, STREAM, FOUR_LANES, FOUR_STREAMS };

struct job {
  char* target;
  const char* source;
  size_t size;
  enum method method;
  atomic_size_t next;
};

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static void copy_piece(char* to, const char* from, size_t size, enum method method) {
  size_t at = 0;
#ifdef __AVX__
  for (; method == VECTOR && at + 32 <= size; at += 32)
    _mm256_store_si256((void*)(to + at), _mm256_loadu_si256((const void*)(from + at)));
  for (; method == PREFETCH && at + 32 <= size; at += 32) {
    if (at % 64 == 0) _mm_prefetch(from + at + 4096, _MM_HINT_T1);
    _mm256_store_si256((void*)(to + at), _mm256_loadu_si256((const void*)(from + at)));
  }
  for (; method == STREAM && at + 32 <= size; at += 32)
    _mm256_stream_si256((void*)(to + at), _mm256_loadu_si256((const void*)(from + at)));
  if (method == FOUR_LANES || method == FOUR_STREAMS) {
    size_t lane = size / 256 * 64;
    for (size_t first = 0; first < lane; first += 64)
      for (size_t line = first; line < 4 * lane; line += lane) {
        _mm_prefetch(from + line + 512, _MM_HINT_T1);
        if (method == FOUR_LANES) memcpy(to + line, from + line, 64);
        for (size_t half = line; method == FOUR_STREAMS && half < line + 64; half += 32)
          _mm256_stream_si256((void*)(to + half), _mm256_loadu_si256((const void*)(from + half)));
      }
    at = 4 * lane;
  }
  _mm_sfence();
#endif
  memcpy(to + at, from + at, size - at);
}

static void* work(void* argument) {
  struct job* job = argument;
  for (size_t at; (at = atomic_fetch_add(&job->next, HUGE_PAGE)) < job->size;) {
    size_t end = smaller(at + HUGE_PAGE, job->size);
    madvise(job->target + at, end - at, MADV_POPULATE_WRITE);
    for (; at < end; at += PIECE)
      copy_piece(job->target + at, job->source + at, smaller(PIECE, end - at), job->method);
  }
  return NULL;
}

// `target` is untouched memory, aligned to a huge page.
void copy_block(char* target, const char* source, size_t size, int threads, int method) {
  struct job job = {target, source, size, method, 0};
  madvise(target, size, MADV_HUGEPAGE);
  pthread_t helpers[threads];
  size_t wanted = smaller(threads - 1, size / HUGE_PAGE), started = 0;
  while (started < wanted && pthread_create(&helpers[started], NULL, work, &job) == 0) started++;
  work(&job);
  while (started > 0) pthread_join(helpers[--started], NULL);
}
