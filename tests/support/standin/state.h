// What the stand-in driver knows. One mutex guards all of it.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "declarations.h"

namespace standin {

constexpr uint64_t kGranule = 2 << 20;
enum Route { kDeviceToDevice, kDeviceToHost, kHostToDevice };
enum KernelMode { kKernelAbsent, kKernelCorrect, kKernelWrong };

struct Operation {
  std::function<bool()> ready = {};  // Under the lock. Empty means at once.
  std::function<bool()> valid = {};  // Under the lock, just before running.
  std::function<void()> run = {};    // Without the lock.
  std::shared_ptr<bool> ended = {};
};

struct Stream {
  bool callers = false;   // Made by a test, to play the engine's stream.
  bool blocking = false;  // Ordered with the legacy stream, in both directions.
  bool destroyed = false;
  bool capturing = false;
  std::shared_ptr<bool> gate;  // True once the latest hold is released.
  std::deque<Operation> queue;
  std::thread thread;
};

struct Mapped {
  uint64_t bytes;
  bool accessible = false;
};

struct Fault {
  std::string call;
  int64_t skip, times;
  CUresult code;
};

struct Books {
  std::map<std::string, int64_t> settings = {
      {"gpus", 0},          {"version", 13000},       {"total_bytes", 96LL << 30},
      {"host_pointers", 1}, {"multiprocessors", 132}, {"kernel", kKernelAbsent}};
  std::map<std::string, int64_t> calls;
  std::map<std::string, int64_t> largest;           // Of a batch, and of a launch.
  std::map<uint64_t, uint64_t> per_thread_streams;  // By a number that no two threads share.
  std::set<std::string> held_calls;
  std::vector<Fault> faults;
  std::string violations;
  CUresult sticky = CUDA_SUCCESS;
  int64_t context_references = 0;
  std::map<uint64_t, std::shared_ptr<bool>> events;  // Whether the latest record has ended.
  std::map<uint64_t, uint64_t> allocations, reservations, registrations;
  std::map<uint64_t, Mapped> mappings;
  std::set<uint64_t> modules;
};

struct State : Books {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<uint64_t, std::unique_ptr<Stream>> streams;
  uint64_t next_handle = 1 << 20;
  int running = 0;
  bool stopping = false;
};

// Never destroyed: streams may outlive main.
inline State& state = *new State;
using Lock = std::unique_lock<std::mutex>;

inline CUresult violation(const std::string& rule, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  state.violations += rule + "\n";
  return code;
}

inline uint64_t new_handle() { return state.next_handle += 16; }

// Counts a call, holds or fails it as the test asked, and checks the thread's context.
enum Needs { kNothing, kContext, kContextEvenIfFailed };
CUresult enter(Lock& lock, const std::string& call, Needs needs);

#define ENTER(call, needs) \
  Lock lock(state.mutex);  \
  if (const CUresult refused = enter(lock, call, needs)) return refused

uint64_t create_stream(bool callers, bool blocking = false);
Stream* find_stream(CUstream handle);
void enqueue(Stream& stream, Operation operation);
CUresult synchronize(Lock& lock, Stream& stream);

// A range's memory: one accessible mapping, one registration, or neither.
enum class Kind { kDevice, kPinned, kUnusable };
Kind classify(uint64_t address, uint64_t bytes);

CUresult copy_batch_12_8(CUdeviceptr*, CUdeviceptr*, size_t*, size_t, CUmemcpyAttributes*, size_t*,
                         size_t, size_t*, CUstream);
CUresult copy_batch_13(CUdeviceptr*, CUdeviceptr*, size_t*, size_t, CUmemcpyAttributes*, size_t*,
                       size_t, CUstream);

// Entry points by their unversioned names. In cuda.h, `name` is a macro for the versioned one.
inline std::map<std::string, void*>& entry_points() {
  static std::map<std::string, void*> table;
  return table;
}
#define ENTRY(name, ...)                                                             \
  extern "C" CUresult name(__VA_ARGS__);                                             \
  static const bool listed_##name =                                                  \
      standin::entry_points().emplace(#name, reinterpret_cast<void*>(&name)).second; \
  extern "C" CUresult name(__VA_ARGS__)

}  // namespace standin
