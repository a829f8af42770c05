// Runs tasks on as many threads as torch.set_num_threads allows.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstddef>

namespace fastclone {

// torch runs an operator over this many elements, or fewer, without its thread pool.
constexpr size_t kSerialElements = 32768;

struct Workload {
  size_t tasks;
  size_t nbytes;
  size_t most_elements;  // in any one tensor
};

// Calls run(0) ... run(tasks - 1), and rethrows the first exception once all threads are done.
void run_tasks(Workload work, c10::function_ref<void(size_t)> run);

}  // namespace fastclone
