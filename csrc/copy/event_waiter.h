// Sleeps on CUDA events, with one thread for each busy stream so that none delays another.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "copy/cuda_driver.h"
#include "copy/staging_ring.h"

namespace kvflow::copy {

// Posts a ticket when the last part of its work lets go.
struct Report {
  Report(Completions& completions, Ticket ticket, Status status)
      : completions(completions), ticket(ticket), status(status) {}
  ~Report() { completions.post(ticket, status); }

  Completions& completions;
  const Ticket ticket;
  std::atomic<Status> status;
};

class EventWaiter {
 public:
  struct Work {
    // Null if none could be recorded: the wait is then for `own_stream`, or else the whole context.
    Event event = nullptr;
    Stream own_stream = nullptr;
    uint64_t fence_number = 0;
    StagingRing::Slots slots = {};
    std::shared_ptr<Report> report = {};
  };

  EventWaiter(const Driver& driver, StagingRing& ring);
  ~EventWaiter() { stop(); }

  // These two need the context to be current.
  Status take_event(Event& event);
  void give_back(Event event);

  void watch(Stream stream, Work work);

  // The events of the unfinished fences numbered above `number`.
  std::vector<Event> fences_after(uint64_t number);

  // The status of the first wait that failed. Nothing can be known to have ended after that.
  Status failure() const { return failure_; }

  bool idle();

  // Waits for all work, joins the threads and destroys the events.
  void stop();

 private:
  struct Lane {
    Stream stream = nullptr;
    std::deque<Work> queue;
    std::condition_variable wake;
    std::thread thread;
  };

  Lane& add_lane();
  Lane& lane_for(Stream stream);
  void serve(Lane& lane);
  Status wait_for(const Work& work);

  const Driver& driver_;
  StagingRing& ring_;
  std::atomic<Status> failure_ = 0;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::vector<Event> spare_events_;
  bool stopping_ = false;
};

}  // namespace kvflow::copy
