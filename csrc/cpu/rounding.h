// Stochastic rounding to 16-bit floats: up with the probability that makes the mean exact. Rounding
// to the nearest would undo every step of an average that is under half a unit.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace fastclone {

// A different, unrelated number for each counter. It is too slow for each element, and so seeds a
// tensor or an update.
constexpr uint32_t scramble(uint64_t counter) {
  uint64_t bits = (counter + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 31) * 0xD6E8FEB86659FD93;
  return static_cast<uint32_t>((bits ^ bits >> 29) * 0xD6E8FEB86659FD93 >> 32);
}

// Sixteen random bits for one element. It is cheap enough to keep up with memory.
C10_ALWAYS_INLINE uint32_t noise_of(uint32_t counter) {
  const uint32_t bits = counter * 0x9E3779B1;
  return (bits ^ bits >> 16) * 0x85EBCA6B >> 16;
}

C10_ALWAYS_INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

// Both overloads add noise to the bits that are cut off, so a value that fits stays as it is.

C10_ALWAYS_INLINE void round_into(c10::BFloat16& to, float value, uint32_t noise) {
  to.x = static_cast<uint16_t>((bits_of(value) + (value == value ? noise : 0)) >> 16);
}

C10_ALWAYS_INLINE void round_into(c10::Half& to, float value, uint32_t noise) {
  constexpr int32_t kInfinity = 0x7C00, kNaN = 0x7E00, kExponentStep = 1 << 10;
  constexpr float kLeastNormal = 0x1p-14f;
  const float size = std::abs(value);
  // Denormals have the spacing of the least normal numbers, and so are rounded among those.
  const bool is_denormal = size < kLeastNormal;
  const uint32_t bits = bits_of(size + (is_denormal ? kLeastNormal : 0.f)) + (noise >> 3);
  const int32_t rounded = static_cast<int32_t>(bits >> 13) - (112 + is_denormal) * kExponentStep;
  const int32_t magnitude = value == value ? std::min(rounded, kInfinity) : kNaN;
  to.x = static_cast<uint16_t>(magnitude | (bits_of(value) >> 16 & 0x8000));
}

}  // namespace fastclone
