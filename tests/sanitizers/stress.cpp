// Drives the Python-free core from several threads, and makes each of its allocations fail in turn.
#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <c10/core/CPUAllocator.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>

#include "batch.h"
#include "snapshot.h"
#include "update.h"

// In page_sizes.cpp.
namespace simulated {
size_t page_size();
void describe();
}  // namespace simulated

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

#define EXPECT(condition) TORCH_CHECK(condition, "line ", __LINE__, ": " #condition)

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
  std::vector<fastclone::SealedTensors::Request> requests;
  for (const at::Tensor& source : sources) requests.push_back({source, at::kFloat});
  try {
    const fastclone::SealedTensors image(requests);
    return image.map(image.layouts()).value();
  } catch (const std::system_error&) {
    return {};
  }
}

void update(const Tensors& targets, const Tensors& sources, size_t averaged, double weight) {
  const auto items = [](const Tensors& all) {
    return [&all](size_t i) -> const at::Tensor& { return all[i]; };
  };
  fastclone::Update(targets.size(), items(targets), items(sources), averaged, weight).run();
}

void exercise(const Tensors& sources) {
  Tensors copies = fastclone::clone_tensors(sources);
  expect_equal(copies, sources);
  const Tensors halves = cast(sources, at::kBFloat16);
  expect_equal(halves, sources);

  for (const at::Tensor& copy : copies) copy.zero_();
  update(copies, sources, 0, 1);
  expect_equal(copies, sources);
  update(copies, sources, copies.size(), 0.25);
  update(halves, sources, halves.size(), 0.75);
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

// Mappings that are advised for or against huge pages, or that belong to an image.
size_t count_mappings() {
  std::ifstream file("/proc/self/smaps");
  const std::string text = (std::ostringstream() << file.rdbuf()).str();
  size_t count = 0;
  for (const char* mark : {" hg", " nh", "memfd:fastclone"}) {
    for (size_t at = 0; (at = text.find(mark, at + 1)) != text.npos;) ++count;
  }
  return count;
}

template <typename Work>
void fail_each_allocation(Work work) {
  work();
  const size_t mappings = count_mappings();
  for (long point = 1;; ++point) {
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
  const Tensors large = make_sources({3'600'001, 3, 4096, 4097, 700'001, 1});
  const Tensors many = make_sources({30'001, 5000, 7}, 64);
  std::vector<std::thread> users;
  for (const Tensors* sources : {&large, &many, &many}) {
    users.emplace_back([sources] { exercise(*sources); });
  }
  for (std::thread& user : users) user.join();

#ifndef __SANITIZE_THREAD__
  at::set_num_threads(1);
  const Tensors sources = make_sources({1'100'000, 3, 5000});
  const Tensors originals = fastclone::clone_tensors(sources);
  const Tensors targets = fastclone::clone_tensors(sources);
  fail_each_allocation([&] { fastclone::clone_tensors(sources); });
  fail_each_allocation([&] { update(targets, sources, 2, 0.5); });
  fail_each_allocation([&] { through_image(sources); });
  expect_equal(sources, originals);
#endif
  std::cout << "ok\n";
}
