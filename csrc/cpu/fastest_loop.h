// Finds the fastest loop for a job by timing the candidates on real work.
//
// Which is fastest depends on the CPU, its memory and the state of the pages, so a table by vendor
// would always be wrong somewhere. All candidates give the same bits.
#pragma once

#include <array>
#include <atomic>
#include <string>

#include "kernels.h"

namespace fastclone {

struct Loop {
  // Returns false if the loop cannot do the span, which torch must then do.
  bool (*run)(const Span& span, double weight);
  const char* instructions;
  size_t lanes;
  bool streams;

  std::string name() const;
};

class FastestLoop {
 public:
  static constexpr size_t kMostLoops = 10;

  // The first loop serves until there is a winner.
  void enter(Loop loop) { loops_[count_++] = loop; }

  // Runs the winner, or the next loop on trial. It takes no lock, so it is safe for any number of
  // threads, and across a fork.
  bool run(const Span& span, double weight, Target target);

  // Null until a loop has been chosen.
  const Loop* winner() const { return is_decided_ ? &loops_[winner_] : nullptr; }

  static inline std::atomic<int> forced{-1};

 private:
  // A loop on trial takes this many pieces in a row, because the cost of cached stores falls on the
  // pieces that follow them.
  static constexpr size_t kStreak = 32;
  static constexpr size_t kRounds = 3;

  void decide();

  std::array<Loop, kMostLoops> loops_{};
  size_t count_ = 0;
  std::atomic<size_t> pieces_{0}, winner_{0};
  std::atomic<bool> is_decided_{false};
  std::array<std::atomic<float>, kMostLoops * kStreak * kRounds> seconds_per_byte_{};
};

}  // namespace fastclone
