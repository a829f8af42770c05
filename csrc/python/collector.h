// Keeps the collector from scanning a copy's new containers over and over while it is built.
//
// The pause lasts only while this thread holds the GIL and calls no Python code, so no hook, other
// thread or forked child sees the collector in a state that it did not ask for. So where there is
// no GIL there is no pause: such a Python collects only between bytecodes anyway.
#pragma once

#include "reading.h"

namespace fastclone::python {

class CollectorPause {
 public:
  CollectorPause() { begin(); }
  CollectorPause(const CollectorPause&) = delete;
  ~CollectorPause() { end(); }

  // Surrounds anything that may run Python code, whether or not there is a pause to interrupt.
  class Break {
   public:
    Break() : resume_(end()) {}
    Break(const Break&) = delete;
    ~Break() {
      if (resume_) begin();
    }

   private:
    bool resume_;
  };

 private:
  static void begin() { paused_ = kHasGil && (PyGC_Disable() || paused_); }
  static bool end() {
    const bool was_paused = paused_;
    if (was_paused) PyGC_Enable();
    paused_ = false;
    return was_paused;
  }

  static inline thread_local bool paused_ = false;
};

}  // namespace fastclone::python
