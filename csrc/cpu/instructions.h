// The instruction sets that the loops are built for. None needs a compiler flag: each is selected
// by a function attribute, and used only where the CPU has it.
#pragma once

#include <cstring>

#include "prefetch.h"

#if defined(__x86_64__) && defined(__GNUC__) && !defined(FASTCLONE_PORTABLE)
#include <immintrin.h>
#define FASTCLONE_X86
#elif defined(__aarch64__)
#include <arm_neon.h>
#define FASTCLONE_NEON
#endif

namespace fastclone {

// Each set has `run`, which compiles a function and all that it calls for that set, and
// `move_line`, which copies one cache line to an aligned target. A streaming store skips the read
// that a cached store begins with.

#ifdef FASTCLONE_NEON
struct Baseline {
  static constexpr const char* kName = "neon";
  static constexpr bool kFuses = true, kCanStream = true;

  template <auto kFunction, typename... Arguments>
  __attribute__((flatten)) static auto run(Arguments... arguments) {
    return kFunction(arguments...);
  }
  template <bool kStreams>
  static void move_line(char* to, const char* from) {
    for (size_t at = 0; at < kCacheLine; at += 32) {
      const uint8x16_t low = vld1q_u8(reinterpret_cast<const uint8_t*>(from + at)),
                       high = vld1q_u8(reinterpret_cast<const uint8_t*>(from + at + 16));
      if constexpr (kStreams) {
        asm volatile("stnp %q1, %q2, [%0]" : : "r"(to + at), "w"(low), "w"(high) : "memory");
      } else {
        vst1q_u8(reinterpret_cast<uint8_t*>(to + at), low);
        vst1q_u8(reinterpret_cast<uint8_t*>(to + at + 16), high);
      }
    }
  }
  static void finish_streaming() {}
};
#else
struct Baseline {
  static constexpr const char* kName = "portable";
  static constexpr bool kFuses = false, kCanStream = false;

  template <auto kFunction, typename... Arguments>
  static auto run(Arguments... arguments) {
    return kFunction(arguments...);
  }
  template <bool>
  static void move_line(char* to, const char* from) {
    std::memcpy(to, from, kCacheLine);
  }
  static void finish_streaming() {}
};
#endif

#ifdef FASTCLONE_X86
struct Avx2 {
  static constexpr const char* kName = "avx2";
  static constexpr bool kFuses = true, kCanStream = true;

  static bool is_supported() {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }
  template <auto kFunction, typename... Arguments>
  __attribute__((target("avx2,fma"), flatten)) static auto run(Arguments... arguments) {
    return kFunction(arguments...);
  }
  template <bool kStreams>
  __attribute__((target("avx2"))) static void move_line(char* to, const char* from) {
    for (size_t at = 0; at < kCacheLine; at += 32) {
      const __m256i half = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at));
      auto* place = reinterpret_cast<__m256i*>(to + at);
      kStreams ? _mm256_stream_si256(place, half) : _mm256_store_si256(place, half);
    }
  }
  static void finish_streaming() { _mm_sfence(); }
};

struct Avx512 {
  static constexpr const char* kName = "avx512";
  static constexpr bool kFuses = true, kCanStream = true;

  static bool is_supported() {
    return Avx2::is_supported() && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq");
  }
  template <auto kFunction, typename... Arguments>
  __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,fma"), flatten)) static auto run(
      Arguments... arguments) {
    return kFunction(arguments...);
  }
  template <bool kStreams>
  __attribute__((target("avx512f"))) static void move_line(char* to, const char* from) {
    const __m512i line = _mm512_loadu_si512(from);
    auto* place = reinterpret_cast<__m512i*>(to);
    kStreams ? _mm512_stream_si512(place, line) : _mm512_store_si512(place, line);
  }
  static void finish_streaming() { _mm_sfence(); }
};
#endif

// Calls `use` with each set that is worth trying on this CPU. All sets round alike.
template <typename Use>
void for_each_instruction_set(Use use) {
#ifdef FASTCLONE_X86
  if (Avx2::is_supported()) {
    use(Avx2{});
    if (Avx512::is_supported()) use(Avx512{});
    return;
  }
#endif
  use(Baseline{});
}

}  // namespace fastclone
