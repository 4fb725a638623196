#include "pages/transfers.h"

namespace kvflow {

Ticket Transfers::open(Route route) {
  while (!++last_ticket_ || running_.contains(Ticket{last_ticket_})) continue;
  running_[Ticket{last_ticket_}].route = route;
  ++counts_[static_cast<int>(route)];
  return Ticket{last_ticket_};
}

Ticket Transfers::enqueue(Route route, PageId source, PageId destination) {
  Ticket& ticket = joinable_[static_cast<int>(route)];
  if (ticket == kNoTicket) queued_.push_back(ticket = open(route));
  running_[ticket].pages.emplace_back(source, destination);
  return ticket;
}

Ticket Transfers::fill(Route route, PageId source, PageId destination) {
  Ticket ticket = enqueue(route, source, destination);
  pages_[destination].filling = true;
  pages_[destination].pending = ticket;
  pages_.mark_busy(source, route == Route::kHostToDevice ? kHost : kDevice, 1);
  pages_.mark_busy(destination, kDevice, 1);
  return ticket;
}

Ticket Transfers::copy(PageId source, PageId destination) {
  bool from_device = source != destination && pages_[source].readable_on_device();
  return fill(from_device ? Route::kDeviceToDevice : Route::kHostToDevice, source, destination);
}

void Transfers::count_spare(PageId id, int change) {
  pages_.counters[kDevice][pages_[id].group].spares += change;
  zeroing_bytes_ += change * pages_.pools[kDevice].stride(pages_[id].group);
}

void Transfers::zero(PageId id, bool spare) {
  fill(Route::kZerosToDevice, id, id);
  if (!spare) return;
  pages_[id].spare = true;
  count_spare(id, 1);
  pages_.unpin(id);
}

void Transfers::copy_to_host(PageId id) {
  pages_[id].written = pages_[id].writing = true;
  pages_.mark_busy(id, kHost, 1);
  enqueue(Route::kDeviceToHost, id, id);
}

std::vector<Ticket> Transfers::take_queued() {
  std::ranges::fill(joinable_, kNoTicket);
  return std::exchange(queued_, {});
}

Ticket Transfers::take_unstored(int64_t max_bytes) {
  Ticket ticket = kNoTicket;
  for (PageId id; (id = pages_.write_queue.front()) != kNoPage && max_bytes > 0;) {
    Route route = pages_[id].readable_on_device() ? Route::kDeviceToStore : Route::kHostToStore;
    if (ticket == kNoTicket) ticket = open(route);
    Transfer& transfer = running_[ticket];
    if (transfer.route != route) break;
    transfer.pages.emplace_back(id, id);
    pages_.mark_busy(id, transfer.from(), 1);
    pages_.unqueue_for_stores(id, pages_[id].node);
    max_bytes -= pages_.bytes(id);
    if (route == Route::kDeviceToStore) storing_bytes_ += pages_.bytes(id);
  }
  return ticket;
}

void Transfers::finish(Ticket ticket, bool succeeded) {
  auto found = running_.extract(ticket);
  if (!found) throw InvalidArgument("no such transfer is running");
  const Transfer& transfer = found.mapped();
  const Route route = transfer.route;
  --counts_[static_cast<int>(route)];
  failures_ += !succeeded;
  if (route == Route::kZerosToDevice) zeroings_failed_ = succeeded ? 0 : zeroings_failed_ + 1;
  for (auto [source, destination] : transfer.pages) {
    Page& page = pages_[destination];
    if (route == Route::kDeviceToHost) {
      if (!succeeded || page.write_void) pages_.free_slot(destination, kHost);
      page.writing = page.write_void = false;
    } else if (transfer.is_copy()) {
      if (!succeeded) {
        page.lost = true;
        pages_.withdraw(destination);
      }
      page.filling = false;
      page.foreign = !succeeded;
      if (page.spare) count_spare(destination, -1);
      if (route == Route::kDeviceToDevice) pages_.write_queue.push(destination);
    } else if (route == Route::kDeviceToStore) {
      storing_bytes_ -= pages_.bytes(source);
    }
    if (transfer.is_copy()) {
      Tier to = transfer.to();
      pages_.counters[to][page.group].copied_in += succeeded && to != transfer.from();
      pages_.mark_busy(destination, to, -1);
    }
    pages_.mark_busy(source, transfer.from(), -1);
  }
}

void Transfers::recount(Recount& expected) const {
  for (const auto& [ticket, transfer] : running_) {
    for (auto [source, destination] : transfer.pages) {
      ++expected[transfer.from()][static_cast<size_t>(source)].busy;
      expected[transfer.to()][static_cast<size_t>(destination)].busy += transfer.is_copy();
    }
  }
}

}  // namespace kvflow
