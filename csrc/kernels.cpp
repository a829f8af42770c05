#include "kernels.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "plan.h"
#include "prefetch.h"
#include "threads.h"

#if defined(__x86_64__) && defined(__GNUC__) && !defined(FASTCLONE_PORTABLE)
#include <immintrin.h>
#define FASTCLONE_X86
#endif

namespace fastclone {
namespace {

// Given much more than this at once, memcpy changes to a method that is slower into fresh pages.
constexpr size_t kMemcpyPiece = size_t{128} << 10;

void copy_cached(char* to, const char* from, size_t nbytes) {
  for (size_t done = 0; done < nbytes; done += kMemcpyPiece) {
    std::memcpy(to + done, from + done, std::min(kMemcpyPiece, nbytes - done));
  }
}

// torch's own lerp, so that results agree with it, except that infinities do not become NaN.
template <typename T, bool kFusedMultiplyAdd>
C10_ALWAYS_INLINE void average_loop(const Span& span, double exact_weight) {
  using Math = at::opmath_type<T>;
  T* __restrict to = reinterpret_cast<T*>(span.to);
  const T* __restrict from = reinterpret_cast<const T*>(span.from);
  const Math weight = static_cast<Math>(exact_weight), decay = static_cast<Math>(1 - exact_weight);
  const bool near_target = weight < Math(0.5);
  const Math step = near_target ? weight : weight - 1;
  for (size_t i = 0, count = span.count; i < count; ++i) {
    const Math old = to[i], fresh = from[i], gap = fresh - old, base = near_target ? old : fresh;
    const Math lerp = kFusedMultiplyAdd ? std::fma(step, gap, base) : step * gap + base;
    const Math blend = decay * old + weight * fresh;
    to[i] = static_cast<T>(std::abs(gap) <= std::numeric_limits<Math>::max() ? lerp : blend);
  }
}

#ifdef FASTCLONE_X86
const bool kHasAvx2 =
    (__builtin_cpu_init(), __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));

// Streaming stores skip the read of the target that a cached store begins with. AMD's are only fast
// in a single sequence, and only pay if the kernel has not just zeroed the target. Intel's pay in
// lanes and anywhere, from Ice Lake on, which is the first with GFNI.
const bool kStreamsFreely = __builtin_cpu_is("intel") && __builtin_cpu_supports("gfni");

constexpr size_t kPrefetchDistance = 512;

template <bool kStreams>
__attribute__((target("avx2"), always_inline)) inline void copy_line(char* to, const char* from) {
  const auto* source = reinterpret_cast<const __m256i*>(from);
  auto* line = reinterpret_cast<__m256i*>(to);
  const __m256i low = _mm256_loadu_si256(source), high = _mm256_loadu_si256(source + 1);
  if constexpr (kStreams) {
    _mm256_stream_si256(line, low);
    _mm256_stream_si256(line + 1, high);
  } else {
    _mm256_store_si256(line, low);
    _mm256_store_si256(line + 1, high);
  }
}

// With lanes, several places are read at once, so that memory stays busy while the CPU's prefetcher
// restarts at a new page in one.
template <bool kStreams, size_t kLanes>
__attribute__((target("avx2"))) void copy_lines(char* to, const char* from, size_t nbytes) {
  const size_t head = std::min(nbytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  const size_t lane = (nbytes - head) / (kLanes * kCacheLine) * kCacheLine,
               tail = head + kLanes * lane;
  std::memcpy(to, from, head);
  for (size_t first = head; first < head + lane; first += kCacheLine) {
    for (size_t i = 0; i < kLanes; ++i) {
      const size_t line = first + i * lane;
      if constexpr (kLanes > 1) {
        // It may point past the source, which a prefetch is free to do.
        const uintptr_t ahead = reinterpret_cast<uintptr_t>(from) + line + kPrefetchDistance;
        _mm_prefetch(reinterpret_cast<const char*>(ahead), _MM_HINT_T1);
      }
      copy_line<kStreams>(to + line, from + line);
    }
  }
  if constexpr (kStreams) _mm_sfence();
  std::memcpy(to + tail, from + tail, nbytes - tail);
}

template <typename T>
__attribute__((target("avx2,fma"))) void average_avx2(const Span& span, double weight) {
  average_loop<T, true>(span, weight);
}
#endif

template <typename T>
void average_as(const Span& span, double weight) {
#ifdef FASTCLONE_X86
  if (kHasAvx2) return average_avx2<T>(span, weight);
#endif
#ifdef FP_FAST_FMAF
  average_loop<T, true>(span, weight);
#else
  average_loop<T, false>(span, weight);
#endif
}

at::Tensor borrow(const char* data, size_t count, c10::ScalarType type) {
  c10::DataPtr unowned(const_cast<char*>(data), c10::Device(c10::kCPU));
  return Layout::flat(count, type)
      .over({c10::Storage::use_byte_size_t(), count * c10::elementSize(type), std::move(unowned)});
}

// torch's vectorised kernel does the conversion, in pieces too small to wake its thread pool.
void convert(const Span& span) {
  const size_t most = at::in_parallel_region() ? span.count : kSerialElements;
  for (size_t done = 0; done < span.count; done += most) {
    const Span piece = span.slice(done, std::min(most, span.count - done));
    borrow(piece.to, piece.count, piece.to_type)
        .copy_(borrow(piece.from, piece.count, piece.from_type));
  }
}

void average_converted(const Span& span, double weight) {
  std::unique_ptr<char[]> scratch(new char[span.slice(0, kSerialElements).nbytes()]);
  for (size_t done = 0; done < span.count; done += kSerialElements) {
    const Span piece = span.slice(done, std::min(kSerialElements, span.count - done));
    convert({scratch.get(), piece.from, piece.count, piece.to_type, piece.from_type});
    average_span({piece.to, scratch.get(), piece.count, piece.to_type, piece.to_type}, weight);
  }
}

}  // namespace

Span Span::slice(size_t first, size_t length) const {
  return {to + first * c10::elementSize(to_type), from + first * c10::elementSize(from_type),
          length, to_type, from_type};
}

void copy_span(const Span& span, [[maybe_unused]] Method method) {
  if (span.to_type != span.from_type) return convert(span);
#ifdef FASTCLONE_X86
  if (method != Method::kInCache && kHasAvx2 && span.nbytes() >= 4096) {
    const auto copy = kStreamsFreely                 ? copy_lines<true, 4>
                      : method == Method::kIntoFresh ? copy_lines<false, 4>
                                                     : copy_lines<true, 1>;
    return copy(span.to, span.from, span.nbytes());
  }
#endif
  copy_cached(span.to, span.from, span.nbytes());
}

void average_span(const Span& span, double weight) {
  if (span.to_type != span.from_type) return average_converted(span, weight);
  switch (span.to_type) {
    case at::kFloat:
      return average_as<float>(span, weight);
    case at::kDouble:
      return average_as<double>(span, weight);
    case at::kBFloat16:
      return average_as<at::BFloat16>(span, weight);
    case at::kHalf:
      return average_as<at::Half>(span, weight);
    default:
      TORCH_CHECK(false, "cannot average ", span.to_type);
  }
}

}  // namespace fastclone
