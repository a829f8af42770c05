// The walks in progress on this thread, which nest through copy hooks and share its C stack.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

#include "../memory/system.h"

namespace fastclone::python {

class Walker;

// Lasts for one entry into a walker.
class Nesting {
 public:
  // With `goes_deep`, the walk may use much of a stack whose size is known.
  Nesting(std::weak_ptr<Walker> walker, bool goes_deep) : walks_(walks()) {
    if (walks_.count++ == 0) walks_.stack_floor = floor_below(stack_position(), goes_deep);
    outer_ = std::exchange(walks_.innermost, std::move(walker));
  }
  Nesting(const Nesting&) = delete;
  ~Nesting() {
    --walks_.count;
    walks_.innermost = std::move(outer_);
  }

  static size_t count() { return walks().count; }
  static std::shared_ptr<Walker> innermost() { return walks().innermost.lock(); }

  // Below this address, the general path goes on alone, under Python's recursion limit.
  static uintptr_t stack_floor() { return walks().stack_floor; }
  static uintptr_t stack_position() {
    return reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  }

 private:
  static constexpr uintptr_t kStackBudget = 96 << 10;
  static constexpr uintptr_t kDeepStackBudget = 2 << 20;
  // The room left at the end of a small stack, for whatever the walker calls.
  static constexpr uintptr_t kStackReserve = 48 << 10;

  struct Walks {
    size_t count = 0;
    uintptr_t stack_floor = 0;
    // Weak, because greenlets end their walks in any order.
    std::weak_ptr<Walker> innermost;
    const uintptr_t stack_end = os::end_of_thread_stack();
  };

  static Walks& walks() {
    static thread_local Walks of_this_thread;
    return of_this_thread;
  }

  uintptr_t floor_below(uintptr_t start, bool goes_deep) const {
    // A coroutine library may run this code on a stack other than the thread's own.
    const uintptr_t end = walks_.stack_end < start ? walks_.stack_end : 0;
    const uintptr_t more = goes_deep && end ? std::min(kDeepStackBudget, (start - end) / 2) : 0;
    return std::max(start - std::max(kStackBudget, more), end + kStackReserve);
  }

  Walks& walks_;
  std::weak_ptr<Walker> outer_;
};

}  // namespace fastclone::python
