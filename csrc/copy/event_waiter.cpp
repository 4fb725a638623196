#include "copy/event_waiter.h"

#include <pthread.h>

#include <algorithm>

namespace kvflow::copy {
namespace {

constexpr size_t kMaxLanes = 64;
constexpr unsigned kBlockingSyncWithoutTiming = 0x1 | 0x2;

}  // namespace

EventWaiter::EventWaiter(const Driver& driver, StagingRing& ring) : driver_(driver), ring_(ring) {
  lanes_.reserve(kMaxLanes);
  add_lane();
}

Status EventWaiter::take_event(Event& event) {
  {
    std::lock_guard lock(mutex_);
    if (!spare_events_.empty()) {
      event = spare_events_.back();
      spare_events_.pop_back();
      return 0;
    }
  }
  return driver_.event_create(&event, kBlockingSyncWithoutTiming);
}

void EventWaiter::give_back(Event event) {
  std::lock_guard lock(mutex_);
  spare_events_.push_back(event);
}

void EventWaiter::watch(Stream stream, Work work) {
  std::unique_lock lock(mutex_);
  Lane& lane = lane_for(stream);
  lane.stream = stream;
  lane.queue.push_back(std::move(work));
  lock.unlock();
  lane.wake.notify_one();
}

std::vector<Event> EventWaiter::fences_after(uint64_t number) {
  std::vector<Event> events;
  std::lock_guard lock(mutex_);
  for (const auto& lane : lanes_) {
    for (auto work = lane->queue.rbegin(); work != lane->queue.rend(); ++work) {
      if (work->fence_number == 0) continue;
      if (work->fence_number <= number) break;
      events.push_back(work->event);
    }
  }
  return events;
}

bool EventWaiter::idle() {
  std::lock_guard lock(mutex_);
  return std::ranges::all_of(lanes_, [](const auto& lane) { return lane->queue.empty(); });
}

void EventWaiter::stop() {
  {
    std::lock_guard lock(mutex_);
    if (std::exchange(stopping_, true)) return;
  }
  for (const auto& lane : lanes_) {
    lane->wake.notify_one();
    lane->thread.join();
  }
  const ContextScope scope(driver_);
  for (Event event : std::exchange(spare_events_, {})) driver_.event_destroy(event);
}

EventWaiter::Lane& EventWaiter::add_lane() {
  auto lane = std::make_unique<Lane>();
  lane->thread = std::thread([this, &served = *lane] { serve(served); });
  return *lanes_.emplace_back(std::move(lane));
}

EventWaiter::Lane& EventWaiter::lane_for(Stream stream) {
  Lane* shortest = lanes_.front().get();
  for (const auto& lane : lanes_) {
    if (lane->stream == stream) return *lane;
    if (lane->queue.size() < shortest->queue.size()) shortest = lane.get();
  }
  if (shortest->queue.empty() || lanes_.size() == kMaxLanes) return *shortest;
  try {
    return add_lane();
  } catch (const std::system_error&) {
    return *shortest;  // Out of threads: sharing one makes a report late, never early.
  }
}

Status EventWaiter::wait_for(const Work& work) {
  if (work.event) return driver_.event_synchronize(work.event);
  if (work.own_stream) return driver_.stream_synchronize(work.own_stream);
  return driver_.context_synchronize();
}

void EventWaiter::serve(Lane& lane) {
  pthread_setname_np(pthread_self(), "kvflow-cuda");
  const ContextScope scope(driver_);

  std::unique_lock lock(mutex_);
  while (true) {
    lane.wake.wait(lock, [&] { return stopping_ || !lane.queue.empty(); });
    if (lane.queue.empty()) return;
    const Work& oldest = lane.queue.front();
    lock.unlock();
    const Status status = scope.status() != 0 ? scope.status() : wait_for(oldest);
    if (status != 0) {
      Status none = 0;
      failure_.compare_exchange_strong(none, status);
      oldest.report->status = status;
    }
    ring_.give_back(oldest.slots);

    lock.lock();
    std::shared_ptr<Report> report = oldest.report;
    if (oldest.event) spare_events_.push_back(oldest.event);
    lane.queue.pop_front();
    lock.unlock();
    report.reset();
    lock.lock();
  }
}

}  // namespace kvflow::copy
