// Copies and fences in flight. Each holds its own reference to the slots that it touches.
#include <utility>

#include "pages/pages.h"

namespace kvflow {
namespace {

Tier source_tier(Job job) {
  return job == Job::kHostToDevice || job == Job::kStoreFromHost ? kHost : kDevice;
}

bool touches_host(Job job) { return job == Job::kDeviceToHost || job == Job::kHostToDevice; }

}  // namespace

Ticket Pages::new_transfer(Job job) {
  while (!++last_ticket_ || transfers_.contains(Ticket{last_ticket_})) continue;
  transfers_[Ticket{last_ticket_}].job = job;
  host_transfers_ += touches_host(job);
  return Ticket{last_ticket_};
}

Ticket Pages::open_fence() { return new_transfer(Job::kFence); }

Ticket Pages::enqueue(Job job, PageId source, PageId destination) {
  Ticket& ticket = open_[static_cast<int>(job)];
  if (ticket == kNoTicket) started_.push_back(ticket = new_transfer(job));
  transfers_[ticket].pages.emplace_back(source, destination);
  return ticket;
}

Ticket Pages::copy(PageId source, PageId destination) {
  bool from_device = source != destination && pages_[source].on_device() && !pages_[source].filling;
  Ticket ticket =
      enqueue(from_device ? Job::kDeviceToDevice : Job::kHostToDevice, source, destination);
  pages_[destination].filling = true;
  pages_[destination].pending = ticket;
  mark_busy(source, from_device ? kDevice : kHost, 1);
  mark_busy(destination, kDevice, 1);
  return ticket;
}

std::vector<Ticket> Pages::take_started() {
  std::ranges::fill(open_, kNoTicket);
  return std::exchange(started_, {});
}

void Pages::finish(Ticket ticket, bool succeeded) {
  auto found = transfers_.extract(ticket);
  if (!found) throw InvalidArgument("no such transfer is running");
  Job job = found.mapped().job;
  host_transfers_ -= touches_host(job);
  failures += !succeeded;
  for (auto [source, destination] : found.mapped().pages) {
    Page& page = pages_[destination];
    if (job == Job::kDeviceToHost) {
      if (!succeeded || page.write_void) free_slot(destination, kHost);
      page.writing = page.write_void = false;
      counters[kHost][page.group].copied_in += succeeded;
      mark_busy(destination, kHost, -1);
    } else if (job == Job::kHostToDevice || job == Job::kDeviceToDevice) {
      if (!succeeded) {
        page.lost = true;
        withdraw(destination);
      }
      page.filling = false;
      counters[kDevice][page.group].copied_in += succeeded && job == Job::kHostToDevice;
      if (stores_ && job == Job::kDeviceToDevice && page.node != kNoNode)
        queue_for_stores(destination);
      mark_busy(destination, kDevice, -1);
    } else if (job == Job::kStoreFromDevice) {
      storing_bytes_ -= bytes(source);
    }
    mark_busy(source, source_tier(job), -1);
  }
  write_dirty();
}

void Pages::queue_for_stores(PageId id) {
  Page& page = pages_[id];
  if (page.unstored || !tree.whole(page.node) || (page.filling && !page.on_host())) return;
  // Evicted pages leave dead entries behind, which must not pile up behind a slow store.
  if (unstored_.size() > 2 * ids_.end()) {
    std::vector<bool> seen(ids_.end());
    std::erase_if(unstored_, [&](PageId entry) {
      bool repeated = seen[static_cast<size_t>(entry)];
      seen[static_cast<size_t>(entry)] = true;
      return repeated || !pages_[entry].unstored;
    });
  }
  page.unstored = true;
  unstored_.push_back(id);
}

void Pages::queue_all_for_stores() {
  for (NodeId root : tree.roots()) {
    for (NodeId node : tree.subtree(root)) {
      for (size_t group = 0; group < groups.size(); ++group) {
        PageId id = tree.page(node, group);
        if (id == kNoPage) continue;
        queue_for_stores(id);
        refile(id);
      }
    }
  }
}

Ticket Pages::take_unstored(int64_t max_bytes) {
  Ticket ticket = kNoTicket;
  for (; !unstored_.empty() && max_bytes > 0; unstored_.pop_front()) {
    PageId id = unstored_.front();
    Page& page = pages_[id];
    if (!page.unstored) continue;
    Job job = page.on_device() && !page.filling ? Job::kStoreFromDevice : Job::kStoreFromHost;
    if (ticket == kNoTicket) ticket = new_transfer(job);
    Transfer& transfer = transfers_[ticket];
    if (transfer.job != job) break;
    transfer.pages.emplace_back(id, id);
    mark_busy(id, source_tier(job), 1);
    unqueue_for_stores(id, page.node);
    max_bytes -= bytes(id);
    if (job == Job::kStoreFromDevice) storing_bytes_ += bytes(id);
  }
  return ticket;
}

void Pages::set_shedding(bool shedding) {
  if (std::exchange(shedding_, shedding) == shedding || !shedding) return;
  for (PageId id = waiting_.front, next; id != kNoPage; id = next) {
    next = pages_[id].links[kDevice].next;
    refile(id);
  }
}

}  // namespace kvflow
