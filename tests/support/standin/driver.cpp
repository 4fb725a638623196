// A libcuda.so.1 for tests, and the controls that Python has over it.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "copy/cuda_driver.h"
#include "copy/span.h"
#include "state.h"

using namespace standin;

// One translation unit, in this order, because it is compiled when the tests start.
// clang-format off
#include "context.inc"
#include "streams.inc"
#include "memory.inc"
#include "copies.inc"
// clang-format on

namespace {

// kvflow declares the driver's calls without cuda.h. Each must pass its values as the real one
// does.
template <typename Ours, typename Real>
constexpr bool kAlike =
    sizeof(Ours) == sizeof(Real) && std::is_pointer_v<Ours> == std::is_pointer_v<Real>;

template <typename... Ours, typename... Real>
constexpr bool same_call(int (*kvflow::copy::Driver::*)(Ours...), CUresult (*)(Real...)) {
  return (kAlike<Ours, Real> && ...);
}

using kvflow::copy::BatchAttributes;
using kvflow::copy::Driver;
static_assert(same_call(&Driver::context_get, cuCtxGetCurrent));
static_assert(same_call(&Driver::context_set, cuCtxSetCurrent));
static_assert(same_call(&Driver::context_synchronize, cuCtxSynchronize));
static_assert(same_call(&Driver::exchange_capture_mode, cuThreadExchangeStreamCaptureMode));
static_assert(same_call(&Driver::event_create, cuEventCreate));
static_assert(same_call(&Driver::event_destroy, cuEventDestroy));
static_assert(same_call(&Driver::event_record, cuEventRecord));
static_assert(same_call(&Driver::event_synchronize, cuEventSynchronize));
static_assert(same_call(&Driver::stream_is_capturing, cuStreamIsCapturing));
static_assert(same_call(&Driver::stream_synchronize, cuStreamSynchronize));
static_assert(same_call(&Driver::stream_wait_event, cuStreamWaitEvent));
static_assert(same_call(&Driver::launch_kernel, cuLaunchKernel));
static_assert(same_call(&Driver::copy_one, cuMemcpyAsync));
static_assert(same_call(&Driver::set_bytes, cuMemsetD8Async));
static_assert(same_call(&Driver::copy_batch_12_8, copy_batch_12_8));
static_assert(same_call(&Driver::copy_batch_13, copy_batch_13));
static_assert(sizeof(BatchAttributes) == sizeof(CUmemcpyAttributes));
static_assert(offsetof(BatchAttributes, flags) == offsetof(CUmemcpyAttributes, flags));

// Gives the lock, and wakes every stream and held call afterwards.
struct Change {
  Lock lock{state.mutex};
  ~Change() { state.changed.notify_all(); }
};

Stream& callers_stream(uint64_t handle) { return *find_stream(reinterpret_cast<CUstream>(handle)); }

}  // namespace

extern "C" {

void standin_release_everything() {
  Change change;
  state.held_calls.clear();
  state.faults.clear();
  std::erase_if(state.settings, [](const auto& one) { return one.first.starts_with("hold_"); });
  for (const auto& [handle, stream] : state.streams) {
    if (stream->gate) *stream->gate = true;
    stream->capturing = false;
  }
}

void standin_reset() {
  Change change;
  state.stopping = true;
  state.changed.notify_all();
  auto streams = std::exchange(state.streams, {});
  change.lock.unlock();
  for (const auto& [handle, stream] : streams) stream->thread.join();
  change.lock.lock();
  state.stopping = false;
  static_cast<Books&>(state) = {};
}

void standin_set(const char* name, int64_t value) {
  Change change;
  state.settings[name] = value;
}

void standin_fail(const char* call, int64_t skip, int64_t times, int64_t code) {
  Change change;
  state.faults.push_back({call, skip, times, static_cast<CUresult>(code)});
}

void standin_poison(int64_t code) {
  Change change;
  state.sticky = static_cast<CUresult>(code);
}

void standin_hold_call(const char* call, int64_t held) {
  Change change;
  held ? void(state.held_calls.insert(call)) : void(state.held_calls.erase(call));
}

int64_t standin_calls(const char* call) {
  Lock lock(state.mutex);
  return state.calls[call];
}

int64_t standin_live(const char* kind) {
  Lock lock(state.mutex);
  std::map<std::string, size_t> live = {{"contexts", state.context_references},
                                        {"events", state.events.size()},
                                        {"allocations", state.allocations.size()},
                                        {"mappings", state.mappings.size()},
                                        {"reservations", state.reservations.size()},
                                        {"registrations", state.registrations.size()},
                                        {"modules", state.modules.size()}};
  for (const auto& [handle, stream] : state.streams) {
    live["streams"] += !stream->callers && !stream->destroyed;
  }
  return live[kind];
}

int64_t standin_take_violations(char* text, int64_t room) {
  Lock lock(state.mutex);
  return std::exchange(state.violations, {}).copy(text, room);
}

int64_t standin_largest(const char* what) {
  Lock lock(state.mutex);
  return state.largest[what];
}

int64_t standin_stream_create(int64_t blocking) {
  Lock lock(state.mutex);
  return create_stream(true, blocking);
}

void standin_stream_hold(uint64_t handle, int64_t held) {
  Change change;
  Stream& stream = callers_stream(handle);
  if (!held && stream.gate) *std::exchange(stream.gate, nullptr) = true;
  if (held && !stream.gate) {
    stream.gate = std::make_shared<bool>(false);
    enqueue(stream, {.ready = [gate = stream.gate] { return *gate; }});
  }
}

void standin_stream_capture(uint64_t handle, int64_t capturing) {
  Change change;
  callers_stream(handle).capturing = capturing;
}

// A kernel of the engine's. `device` is whichever of the two addresses is on the device.
void standin_stream_copy(uint64_t handle, uint64_t to, uint64_t from, uint64_t bytes,
                         uint64_t device) {
  Change change;
  const auto valid = [=] {
    return (classify(device, 1) == Kind::kDevice &&
            classify(device + bytes - 1, 1) == Kind::kDevice) ||
           !violation("a forward pass touched unmapped memory");
  };
  enqueue(callers_stream(handle),
          {.valid = valid, .run = [=] { std::memcpy(pointer(to), pointer(from), bytes); }});
}

void standin_stream_call(uint64_t handle, uint64_t function) {
  Change change;
  enqueue(callers_stream(handle), {.run = reinterpret_cast<void (*)()>(function)});
}

void standin_stream_synchronize(uint64_t handle) {
  Lock lock(state.mutex);
  synchronize(lock, callers_stream(handle));
}

}  // extern "C"
