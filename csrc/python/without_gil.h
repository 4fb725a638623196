// Lets go of the GIL for a call that may outlast the interpreter.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace kvflow {

class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

  // Before 3.14, an exiting Python unwinds a daemon thread that asks for the GIL. Through a
  // destructor that aborts the process, so the thread sleeps here until the process ends.
  ~GilReleased() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

using WithoutGil = nanobind::call_guard<GilReleased>;

}  // namespace kvflow
