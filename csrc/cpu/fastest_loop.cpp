#include "fastest_loop.h"

#include <algorithm>
#include <chrono>
#include <limits>

namespace fastclone {
namespace {

constexpr size_t kShortestTimed = size_t{128} << 10;
// The trials repeat after about 32 GB, so that the winner of a noisy moment does not serve for
// ever.
constexpr size_t kPiecesBetweenTrials = size_t{1} << 17;

}  // namespace

std::string Loop::name() const {
  return instructions + std::string(streams ? ", streaming" : "") +
         (lanes > 1 ? ", " + std::to_string(lanes) + " lanes" : "");
}

bool FastestLoop::run(const Span& span, double weight, Target target) {
  if (const int number = forced; number >= 0) return loops_[number % count_].run(span, weight);
  if (target == Target::kInCache) return loops_[0].run(span, weight);
  if (span.nbytes() < kShortestTimed) return loops_[winner_].run(span, weight);
  const size_t piece = pieces_++ % kPiecesBetweenTrials, trials = count_ * kStreak * kRounds;
  if (piece == trials) decide();
  if (piece >= trials) return loops_[winner_].run(span, weight);
  const auto start = std::chrono::steady_clock::now();
  const bool is_done = loops_[piece / kStreak % count_].run(span, weight);
  const std::chrono::duration<float> taken = std::chrono::steady_clock::now() - start;
  seconds_per_byte_[piece] = taken.count() / span.nbytes();
  return is_done;
}

void FastestLoop::decide() {
  float best = std::numeric_limits<float>::infinity();
  for (size_t loop = 0; loop < count_; ++loop) {
    std::array<float, kRounds * kStreak / 2> samples;
    auto end = samples.begin();
    for (size_t round = 0; round < kRounds; ++round) {
      for (size_t piece = kStreak / 2; piece < kStreak; ++piece) {
        // Another thread may not have finished its piece.
        const float sample = seconds_per_byte_[(round * count_ + loop) * kStreak + piece];
        if (sample > 0) *end++ = sample;
      }
    }
    const auto median = samples.begin() + (end - samples.begin()) / 2;
    std::nth_element(samples.begin(), median, end);
    if (median != end && *median < best) best = *median, winner_ = loop;
  }
  is_decided_ = true;
}

}  // namespace fastclone
