// Drives the Python-free core from several threads, and makes each of its allocations fail in turn.
#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <c10/core/CPUAllocator.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>

#include "expect.h"
#include "ops/batch.h"
#include "ops/mean.h"
#include "ops/snapshot.h"
#include "ops/update.h"

// In page_sizes.cpp.
namespace simulated {
size_t page_size();
void describe();
}  // namespace simulated

// In every_loop.cpp.
namespace every_loop {
void check_candidates();
void check_timing_on_threads();
}  // namespace every_loop

namespace {

// Counts down; the allocation that takes it to 0 fails.
thread_local long allocations_left = -1;

bool is_allocation_refused() { return allocations_left > 0 && --allocations_left == 0; }

struct FlakyAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    if (is_allocation_refused()) throw std::bad_alloc();
    return c10::GetDefaultCPUAllocator()->allocate(nbytes);
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
} flaky_allocator;

using Tensors = std::vector<at::Tensor>;
using fastclone::Change;

Tensors make_sources(std::initializer_list<int64_t> sizes, int repeats = 1) {
  Tensors sources;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    for (int64_t size : sizes) sources.push_back(at::arange(size, at::kFloat).add(repeat));
  }
  return sources;
}

Tensors cast(const Tensors& sources, at::ScalarType dtype) {
  fastclone::Batch batch;
  Tensors copies;
  for (const at::Tensor& source : sources) copies.push_back(batch.add(source, dtype));
  batch.allocate();
  batch.fill();
  return copies;
}

void expect_equal(const Tensors& copies, const Tensors& sources) {
  EXPECT(copies.size() == sources.size());
  for (size_t i = 0; i < copies.size(); ++i) {
    EXPECT(copies[i].equal(sources[i].to(copies[i].dtype())) && !copies[i].is_alias_of(sources[i]));
  }
}

// Empty where the system has no images.
Tensors through_image(const Tensors& sources) {
  std::vector<fastclone::Layout> layouts;
  for (const at::Tensor& source : sources) {
    layouts.push_back(fastclone::Layout::compact(source, source.scalar_type()));
  }
  try {
    return fastclone::SealedTensors(sources).map(layouts).value();
  } catch (const std::system_error&) {
    return {};
  }
}

auto items(const Tensors& all) {
  return [&all](size_t i) -> const at::Tensor& { return all[i]; };
}

void update(const Tensors& targets, const Tensors& sources, size_t changed, Change change) {
  const fastclone::Update plan(targets.size(), items(targets), items(sources), changed, change);
  EXPECT(plan.leftovers().empty());
  plan.run();
}

void write_mean(const Tensors& targets, const Tensors& a, const Tensors& b) {
  const auto first = items(a), second = items(b);
  const fastclone::Mean mean(targets.size(), items(targets), {first, second}, {{1, 0.75}, 2, 1, 0},
                             0);
  EXPECT(mean.is_simple());
  mean.run();
}

void swap_and_average(const Tensors& sources) {
  const Tensors ours = fastclone::clone_tensors(sources),
                theirs = fastclone::clone_tensors(sources);
  for (const at::Tensor& tensor : ours) tensor.mul_(4);
  for (const at::Tensor& tensor : theirs) tensor.zero_();
  update(ours, theirs, ours.size(), Change::swap());
  write_mean(ours, theirs, ours);
  expect_equal(ours, sources);
}

void exercise(const Tensors& sources) {
  Tensors copies = fastclone::clone_tensors(sources);
  expect_equal(copies, sources);
  const Tensors halves = cast(sources, at::kBFloat16);
  expect_equal(halves, sources);

  for (const at::Tensor& copy : copies) copy.zero_();
  update(copies, sources, 0, Change::copy());
  expect_equal(copies, sources);
  update(copies, sources, copies.size(), {0.75});
  // Rounding is stochastic, so only a source that bfloat16 holds exactly leaves them as they are.
  update(halves, cast(halves, at::kFloat), halves.size(), {0.25});
  expect_equal(copies, sources);
  expect_equal(halves, sources);

  const Tensors mapped = through_image(sources);
  EXPECT(mapped.empty() == (fastclone::os::mapping_limit() == 0));
  if (!mapped.empty()) expect_equal(mapped, sources);

  // Two threads free alternate storages of one mapping, around a survivor.
  const auto free_from = [&](size_t first) {
    for (size_t i = first; i < copies.size(); i += 2) copies[i].reset();
  };
  std::thread other(free_from, 1);
  free_from(2);
  other.join();
  EXPECT(copies[0].equal(sources[0]));
}

bool keeps_pages() { return fastclone::os::mapping_limit() > 0; }

// Each copy gives way to the next, but for one tensor.
void copy_in_a_loop(const Tensors& sources) {
  Tensors last, survivors, originals;
  for (size_t turn = 0; turn < 6; ++turn) {
    last = fastclone::clone_tensors(sources);
    expect_equal(last, sources);
    const size_t spared = turn % sources.size();
    survivors.push_back(last[spared].neg_());
    originals.push_back(sources[spared].neg());
  }
  expect_equal(survivors, originals);
}

void keep_pages_of(const Tensors& sources) {
  fastclone::give_back_kept_pages();
  for (int turn = 0; turn < 2; ++turn) fastclone::clone_tensors(sources);
  EXPECT((fastclone::kept_bytes() > 0) == keeps_pages());
}

// No other thread may be copying, as it would read the environment.
void let_the_timer_run_out(const Tensors& sources) {
  keep_pages_of(sources);
  setenv("FASTCLONE_KEEP_SECONDS", "0.7", /*overwrite=*/1);
  fastclone::clone_tensors(sources);
  while (fastclone::kept_bytes() > 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  setenv("FASTCLONE_KEEP_SECONDS", "1000", /*overwrite=*/1);
}

[[maybe_unused]] void fork_with_kept_pages(const Tensors& sources) {
  keep_pages_of(sources);
  Tensors inherited = fastclone::clone_tensors(sources);
  fastclone::clone_tensors(sources);
  if (fork() == 0) {
    EXPECT(fastclone::kept_bytes() == 0);
    expect_equal(inherited, sources);
    inherited = fastclone::clone_tensors(sources);
    expect_equal(inherited, sources);
    _exit(0);
  }
  int status = -1;
  EXPECT(wait(&status) > 0 && status == 0 && (fastclone::kept_bytes() > 0) == keeps_pages());
}

// Mappings that are advised for or against huge pages, or that belong to an image.
size_t count_mappings() {
  fastclone::give_back_kept_pages();
  std::ifstream file("/proc/self/smaps");
  const std::string text = (std::ostringstream() << file.rdbuf()).str();
  size_t count = 0;
  for (const char* mark : {" hg", " nh", "memfd:fastclone"}) {
    for (size_t at = 0; (at = text.find(mark, at + 1)) != text.npos;) ++count;
  }
  return count;
}

// With `kept`, each attempt finds the pages of a copy of those tensors.
template <typename Work>
void fail_each_allocation(Work work, const Tensors& kept = {}) {
  work();
  const size_t mappings = count_mappings();
  for (long point = 1;; ++point) {
    if (!kept.empty()) keep_pages_of(kept);
    allocations_left = point;
    try {
      work();
    } catch (const std::bad_alloc&) {
    }
    if (std::exchange(allocations_left, -1) != 0) {
      EXPECT(count_mappings() == mappings);
      // An update, which allocates least, makes four allocations.
      EXPECT(point > 4);
      return;
    }
  }
}

}  // namespace

#ifdef __SANITIZE_THREAD__
// OpenMP's own synchronisation is invisible to ThreadSanitizer, so real threads play torch's pool.
extern "C" int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t,
                                      void (*run)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = begin; i < end; ++i) threads.emplace_back(run, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}
// The core sees four threads, while torch's operators run on one.
namespace at {
int get_num_threads() { return 4; }
}  // namespace at
#else
void* operator new(size_t nbytes) {
  void* memory = is_allocation_refused() ? nullptr : std::malloc(nbytes);
  if (!memory) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
#endif

int main() {
  if (simulated::page_size()) return simulated::describe(), 0;
  c10::SetCPUAllocator(&flaky_allocator, /*priority=*/1);
  setenv("FASTCLONE_KEEP_SECONDS", "1000", /*overwrite=*/1);
  every_loop::check_candidates();
  every_loop::check_timing_on_threads();
  const Tensors large = make_sources({3'600'001, 3, 4096, 4097, 700'001, 1});
  const Tensors many = make_sources({30'001, 5000, 7}, 64);
  const Tensors sources = make_sources({1'100'000, 3, 5000});
  const Tensors others = make_sources({6000, 300'001, 4097}, 4);
  std::vector<std::thread> users;
  for (const Tensors* all : {&large, &many, &many}) users.emplace_back([all] { exercise(*all); });
  for (const Tensors* all : {&sources, &others}) {
    users.emplace_back([all] { copy_in_a_loop(*all), swap_and_average(*all); });
  }
  for (std::thread& user : users) user.join();
  fastclone::force_fused(true);
  swap_and_average(others);
  fastclone::force_fused(false);
  let_the_timer_run_out(sources);

#ifndef __SANITIZE_THREAD__
  at::set_num_threads(1);
  fork_with_kept_pages(sources);
  const Tensors originals = fastclone::clone_tensors(sources);
  const Tensors targets = fastclone::clone_tensors(sources);
  const Tensors small = make_sources({3, 5000}), small_too = make_sources({3, 5000});
  const Tensors twice = make_sources({1'100'000, 5000}, 2);
  fail_each_allocation([&] { fastclone::clone_tensors(sources); });
  fail_each_allocation([&] { fastclone::clone_tensors(twice); }, sources);
  fail_each_allocation([&] { update(targets, sources, 2, {0.5}); });
  fail_each_allocation([&] { update(small, small_too, 2, Change::swap()); });
  fail_each_allocation([&] { write_mean(small, small, small_too); });
  fail_each_allocation([&] { through_image(sources); });
  expect_equal(sources, originals);
#endif
  // The timer is running at exit.
  keep_pages_of(sources);
  std::cout << "ok\n";
}
