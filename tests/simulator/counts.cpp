// Tallies, which nest.
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "simulator.h"

namespace simulator {
namespace {

struct Tally {
  std::map<std::string, int64_t> totals, levels;
};

// The simulator's state is never destroyed, because tensors may die after static destructors.
auto& tally_mutex = *new std::mutex;
auto& tallies = *new std::vector<Tally>;

void open_tally() {
  const std::lock_guard lock(tally_mutex);
  tallies.emplace_back();
}

c10::Dict<std::string, int64_t> close_tally() {
  const std::lock_guard lock(tally_mutex);
  TORCH_CHECK(!tallies.empty(), "no tally is open");
  c10::Dict<std::string, int64_t> totals;
  for (const auto& [name, total] : tallies.back().totals) totals.insert(name, total);
  tallies.pop_back();
  return totals;
}

}  // namespace

void count(const std::string& name, int64_t amount) {
  const std::lock_guard lock(tally_mutex);
  for (Tally& tally : tallies) tally.totals[name] += amount;
}

void count_peak(const std::string& name, int64_t change) {
  const std::lock_guard lock(tally_mutex);
  for (Tally& tally : tallies) {
    tally.totals[name] = std::max(tally.totals[name], tally.levels[name] += change);
  }
}

TORCH_LIBRARY_FRAGMENT(simulator, library) {
  library.def("open_tally", open_tally);
  library.def("close_tally", close_tally);
}

}  // namespace simulator
