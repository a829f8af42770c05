#include "threads.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "../memory/system.h"

// at::parallel_for is a header template that runs serially unless its caller is built with
// OpenMP. This exported function (torch 2.10 and later) needs no such flag.
#if __has_include(<torch/csrc/stable/c/shim.h>)
#include <torch/csrc/stable/c/shim.h>
#define FASTCLONE_HAS_TORCH_POOL
#endif

namespace fastclone {
namespace {

// Below these sizes, waking or starting a thread takes longer than it saves.
constexpr size_t kWorthWaking = size_t{1} << 19;
constexpr size_t kWorthStarting = size_t{8} << 20;

using Worker = c10::function_ref<void()>;

// OpenMP's pool hangs in a child forked after its first use. So a child never uses it, and a
// parent only starts it where torch's own copy of the same tensors would have.
bool run_on_torch_pool([[maybe_unused]] Workload work, [[maybe_unused]] size_t threads,
                       [[maybe_unused]] Worker worker) {
#ifdef FASTCLONE_HAS_TORCH_POOL
  if (work.most_elements > kSerialElements && !os::is_forked_child()) {
    const auto enter = [](int64_t, int64_t, void* context) { (*static_cast<Worker*>(context))(); };
    return torch_parallel_for(0, static_cast<int64_t>(threads), 1, enter, &worker) == 0;
  }
#endif
  return false;
}

void run_on_new_threads(size_t threads, Worker worker) {
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < threads) helpers.emplace_back(worker);
  } catch (const std::exception&) {
    // The threads that did start take all the tasks.
  }
  worker();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void run_tasks(Workload work, c10::function_ref<void(size_t)> run) {
  std::atomic<size_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto worker = [&]() noexcept {
    try {
      for (size_t task; (task = next++) < work.tasks;) run(task);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  const size_t threads =
      work.nbytes < kWorthWaking ? 1 : std::min<size_t>(at::get_num_threads(), work.tasks);
  if (threads <= 1 || !run_on_torch_pool(work, threads, worker)) {
    run_on_new_threads(std::min(threads, work.nbytes / kWorthStarting + 1), worker);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fastclone
