// What the books ask to have moved, and the keys that it goes under.
#include "python/core.h"

namespace kvflow {
namespace {

nb::object key_array(std::vector<Key> keys) {
  return to_array<uint8_t>(std::move(keys), sizeof(Key));
}

nb::tuple range_arrays(const std::vector<PageRange>& ranges) {
  std::vector<Key> keys;
  std::vector<uint64_t> offsets, sizes;
  for (const PageRange& range : ranges) {
    keys.push_back(range.key);
    offsets.push_back(range.offset);
    sizes.push_back(range.bytes);
  }
  return nb::make_tuple(key_array(std::move(keys)), to_array<uint64_t>(std::move(offsets)),
                        to_array<uint64_t>(std::move(sizes)));
}

nb::list take_copies(Books& books, uint64_t device, uint64_t host) {
  const uint64_t base[] = {device, host};
  const PageDirectory& pages = books.pages;
  nb::list batches;
  for (Ticket ticket : books.transfers.take_queued()) {
    const Transfer& transfer = books.transfers[ticket];
    const Tier from = transfer.from(), to = transfer.to();
    std::vector<std::array<uint64_t, 3>> spans;
    uint64_t total = 0;
    for (auto [source, destination] : transfer.pages) {
      uint64_t bytes = pages.bytes(source);
      spans.push_back({base[from] + pages.offset(source, from),
                       base[to] + pages.offset(destination, to), bytes});
      total += bytes;
    }
    batches.append(nb::make_tuple(ticket, static_cast<int>(transfer.route),
                                  to_array<uint64_t>(std::move(spans), 3), total));
  }
  return batches;
}

nb::object take_unstored(Books& books, int64_t max_bytes) {
  Ticket ticket = books.transfers.take_unstored(max_bytes);
  if (ticket == kNoTicket) return nb::none();
  const PageDirectory& pages = books.pages;
  const Transfer& transfer = books.transfers[ticket];
  std::vector<PageRange> ranges;
  std::vector<uint64_t> depths;
  std::vector<double> times;
  for (auto [id, same] : transfer.pages) {
    ranges.push_back({books.keys.page_key(id), pages.offset(id, transfer.from()), pages.bytes(id)});
    depths.push_back(pages.tree[pages[id].node].depth);
    times.push_back(double{pages[id].used_at} - pages.policy->page_lag(id));
  }
  return nb::make_tuple(ticket, transfer.from() == kHost, range_arrays(ranges),
                        to_array<double>(std::move(times)), to_array<uint64_t>(std::move(depths)));
}

nb::object disk_lags(Books& books, const Sequence& sequence, int blocks) {
  std::vector<double> lags;
  for (int block = 0; block < blocks; ++block)
    lags.push_back(books.pages.policy->block_lag(sequence, block));
  return to_array<double>(std::move(lags));
}

}  // namespace

void bind_transfers(nb::class_<Books>& books) {
  books
      .def_prop_ro("has_work",
                   [](const Books& self) {
                     return self.transfers.has_queued() || !self.pages.write_queue.empty() ||
                            !self.pages.events.empty();
                   })
      .def_prop_ro("has_unstored",
                   [](const Books& self) { return !self.pages.write_queue.empty(); })
      .def_prop_ro("skipped_writes",
                   [](const Books& self) { return self.pages.write_queue.skipped; })
      .def_prop_ro("quiet", on(&Books::transfers, &Transfers::quiet))
      .def("open_fence", on(&Books::transfers, &Transfers::open_fence))
      .def("running", on(&Books::transfers, &Transfers::running))
      .def("finish", &Books::finish)
      .def("take_copies", &take_copies)
      .def("take_unstored", &take_unstored)
      .def("disk_lags", &disk_lags)
      .def("set_disk_size",
           [](Books& self, int64_t bytes) { self.pages.policy->set_disk_bytes(bytes); })
      .def("queue_all_for_stores", on(&Books::pages, &PageDirectory::queue_all_for_stores))
      .def("set_shedding", on(&Books::pages, &PageDirectory::set_shedding))
      .def("block_keys",
           [](Books& self, Sequence& sequence, int blocks) {
             return key_array(self.keys.block_keys(sequence, blocks));
           })
      .def("pages_to_load",
           [](Books& self, Sequence& sequence) {
             return range_arrays(self.keys.pages_to_load(sequence));
           })
      .def("own_pages",
           [](Books& self, Sequence& sequence, nb::bytes secret, int tokens) {
             return range_arrays(self.keys.own_pages(sequence, text(secret), tokens));
           })
      .def("fingerprint", [](Books& self, Sequence& sequence) {
        return nb::bytes(self.keys.fingerprint(sequence).data(), sizeof(Key));
      });
}

}  // namespace kvflow
