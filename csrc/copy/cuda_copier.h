// Enqueues batches, fences and table uploads on CUDA streams. Any thread may upload, and one
// makes every other call.
#pragma once

#include <array>
#include <memory>
#include <span>

#include "copy/event_waiter.h"
#include "copy/pieces.h"

namespace kvflow::copy {

constexpr Status kCapturing = -2;  // The caller's stream is capturing a graph.
constexpr Status kRingFull = -3;   // Earlier uploads did not end in time.

enum class Route { kDeviceToDevice, kDeviceToHost, kHostToDevice };
constexpr size_t kRoutes = 3;

class CudaCopier {
 public:
  struct Limits {
    size_t batch;            // Copies in one driver call. With 1, no batched call is made.
    unsigned kernel_blocks;  // Each takes a multiprocessor from the model.
  };

  CudaCopier(const Driver& driver, std::shared_ptr<Completions> completions,
             std::shared_ptr<Pieces> pieces, std::array<Stream, kRoutes> side_streams,
             uint64_t ring_address, uint64_t ring_bytes, Limits limits);

  // These three post the ticket if they return zero. Otherwise nothing was started.
  Status copy(Ticket ticket, Route route, std::span<const Span> spans);
  Status zero(Ticket ticket, std::span<const Span> spans);  // Each source is its destination.
  Status fence(Ticket ticket, Stream stream);

  // Stages pageable sources through the ring. Always posts the ticket, once what began has ended.
  Status upload(Ticket ticket, Stream stream, std::span<const Span> spans,
                std::chrono::milliseconds patience);

  // Copies and waits, for the check at start-up.
  Status copy_now(Route route, std::span<const Span> spans);

  // Sends batches of many spans, none above `max_bytes`, through `kernel`. Zero turns that off.
  void use_kernel(Route route, Function kernel, uint64_t max_bytes);

  EventWaiter& waiter() { return waiter_; }

 private:
  struct Side {
    Stream stream;
    uint64_t fences_followed = 0;
    Function kernel = nullptr;
    uint64_t kernel_max_bytes = 0;
  };

  struct Enqueued {
    Status status = 0;
    bool started = false;  // Some of the copies may be running, even if `status` is a failure.
    StagingRing::Slots slots = {};
  };

  Side& side(Route route) { return sides_.at(static_cast<size_t>(route)); }
  Status start(Ticket ticket, Route route, const std::function<Enqueued()>& enqueue_work);
  Status check_callers(Stream stream);
  Status follow_fences(Side& side);
  Enqueued enqueue(Route route, std::span<const Span> spans);
  Enqueued enqueue_zeros(std::vector<Span> spans);
  Enqueued enqueue_copies(Stream stream, std::span<const Span> spans);
  Status enqueue_batch(Stream stream, std::span<const Span> spans);
  Enqueued enqueue_kernel(const Side& side, std::span<const Span> spans, StagingRing::Slots slots);
  void watch(Stream stream, EventWaiter::Work work);

  const Driver driver_;
  const Limits limits_;
  std::shared_ptr<Completions> completions_;
  std::shared_ptr<Pieces> pieces_;
  std::array<Side, kRoutes> sides_;
  uint64_t fences_ = 0;
  StagingRing ring_;
  EventWaiter waiter_;
};

}  // namespace kvflow::copy
