// The driver calls made from C++. They arrive as pointers, so kvflow builds without CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "copy/completions.h"

namespace kvflow::copy {

using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Function = struct OpaqueFunction*;

// CUmemcpyAttributes, set to read the source in stream order.
struct BatchAttributes {
  int source_access_order = 1;
  int source_hint[2] = {};
  int destination_hint[2] = {};
  unsigned flags = 0;
};

struct Driver {
  // Gives the address of an entry point as of a CUDA version, or 0 if the driver is older.
  using Lookup = std::function<uintptr_t(const char* name, int version)>;

  Driver(const Lookup& lookup, Context context) : context(context) {
    const auto find = [&]<typename T>(T*& entry, const char* name, int version = 12000) {
      entry = reinterpret_cast<T*>(lookup(name, version));
    };
    find(context_get, "cuCtxGetCurrent");
    find(context_set, "cuCtxSetCurrent");
    find(context_synchronize, "cuCtxSynchronize");
    find(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
    find(event_create, "cuEventCreate");
    find(event_destroy, "cuEventDestroy");
    find(event_record, "cuEventRecord");
    find(event_synchronize, "cuEventSynchronize");
    find(stream_is_capturing, "cuStreamIsCapturing");
    find(stream_synchronize, "cuStreamSynchronize");
    find(stream_wait_event, "cuStreamWaitEvent");
    find(launch_kernel, "cuLaunchKernel");
    find(copy_one, "cuMemcpyAsync");
    find(set_bytes, "cuMemsetD8Async");
    find(copy_batch_12_8, "cuMemcpyBatchAsync", 12080);
    find(copy_batch_13, "cuMemcpyBatchAsync", 13000);
  }

  Context context;
  Status (*context_get)(Context*);
  Status (*context_set)(Context);
  Status (*context_synchronize)();
  Status (*exchange_capture_mode)(int*);
  Status (*event_create)(Event*, unsigned flags);
  Status (*event_destroy)(Event);
  Status (*event_record)(Event, Stream);
  Status (*event_synchronize)(Event);
  Status (*stream_is_capturing)(Stream, int*);
  Status (*stream_synchronize)(Stream);
  Status (*stream_wait_event)(Stream, Event, unsigned flags);
  Status (*launch_kernel)(Function, unsigned grid_x, unsigned, unsigned, unsigned block_x, unsigned,
                          unsigned, unsigned shared_bytes, Stream, void** arguments, void**);
  Status (*copy_one)(uint64_t destination, uint64_t source, size_t bytes, Stream);
  Status (*set_bytes)(uint64_t destination, unsigned char value, size_t bytes, Stream);
  Status (*copy_batch_12_8)(uint64_t* destinations, uint64_t* sources, size_t* bytes, size_t count,
                            BatchAttributes*, size_t* first_of_attributes, size_t attribute_count,
                            size_t* failed_index, Stream);
  Status (*copy_batch_13)(uint64_t* destinations, uint64_t* sources, size_t* bytes, size_t count,
                          BatchAttributes*, size_t* first_of_attributes, size_t attribute_count,
                          Stream);
};

// Makes the driver's context current, and then leaves the thread as it was found. It also relaxes
// the thread's capture mode, or a call could break a graph that any thread is capturing.
class ContextScope {
 public:
  explicit ContextScope(const Driver& driver) : driver_(driver) {
    status_ = driver.context_get(&found_);
    if (status_ == 0 && found_ != driver.context) {
      // Setting replaces the top of the thread's stack, and setting null pops it.
      status_ = driver.context_set(driver.context);
      switched_ = status_ == 0;
    }
    relaxed_ = status_ == 0 && driver.exchange_capture_mode(&capture_mode_) == 0;
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    if (relaxed_) driver_.exchange_capture_mode(&capture_mode_);
    if (switched_) driver_.context_set(found_);
  }

  Status status() const { return status_; }

 private:
  static constexpr int kRelaxed = 2;

  const Driver& driver_;
  Context found_ = nullptr;
  Status status_;
  int capture_mode_ = kRelaxed;
  bool switched_ = false;
  bool relaxed_ = false;
};

}  // namespace kvflow::copy
