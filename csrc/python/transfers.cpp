// What the books ask to have moved, and the keys that it goes under.
#include "python/core.h"
#include "python/without_gil.h"

namespace kvflow {
namespace {

nb::object key_array(std::vector<Key> keys) {
  return to_array<uint8_t>(std::move(keys), sizeof(Key));
}

// Keys, and the group and slot of each.
nb::tuple slot_arrays(const Books& books, const std::vector<KeyedPage>& pages,
                      Tier tier = kDevice) {
  std::vector<Key> keys;
  std::vector<std::array<int32_t, 2>> slots;
  for (auto [key, id] : pages) {
    keys.push_back(key);
    slots.push_back({books.pages[id].group, books.pages.in(id, tier).slot});
  }
  return nb::make_tuple(key_array(std::move(keys)), to_array<int32_t>(std::move(slots), 2));
}

nb::list take_orders(Books& books) {
  const PageDirectory& pages = books.pages;
  nb::list batches;
  for (Ticket ticket : books.transfers.take_queued()) {
    const Transfer& transfer = books.transfers[ticket];
    const bool zeros = transfer.route == Route::kZerosToDevice;
    std::vector<std::array<int32_t, 3>> orders;
    int64_t bytes = 0;
    for (auto [source, destination] : transfer.pages) {
      bytes += pages.bytes(source);
      orders.push_back({pages[source].group,
                        zeros ? kNoSlot : pages.in(source, transfer.from()).slot,
                        pages.in(destination, transfer.to()).slot});
    }
    int route = static_cast<int>(zeros ? Route::kDeviceToDevice : transfer.route);
    batches.append(nb::make_tuple(
        ticket, route, nb::bytes(orders.data(), orders.size() * sizeof orders[0]), bytes, zeros));
  }
  return batches;
}

nb::object take_writes(Books& books, int64_t max_bytes) {
  Ticket ticket = books.transfers.take_unstored(max_bytes);
  if (ticket == kNoTicket) return nb::none();
  const PageDirectory& pages = books.pages;
  const Transfer& transfer = books.transfers[ticket];
  std::vector<KeyedPage> keyed;
  std::vector<uint64_t> depths;
  std::vector<double> times;
  for (auto [id, same] : transfer.pages) {
    keyed.push_back({books.keys.page_key(id), id});
    depths.push_back(pages.tree[pages[id].node].depth);
    times.push_back(double{pages[id].used_at} - pages.policy->page_lag(id));
  }
  return nb::make_tuple(ticket, transfer.from(), slot_arrays(books, keyed, transfer.from()),
                        to_array<double>(std::move(times)), to_array<uint64_t>(std::move(depths)));
}

nb::object disk_lags(Books& books, const Sequence& sequence, int blocks) {
  std::vector<double> lags;
  for (int block = 0; block < blocks; ++block)
    lags.push_back(books.pages.policy->block_lag(sequence, block));
  return to_array<double>(std::move(lags));
}

// Notes its hit, if memory served any of that, or with `whole` all its blocks.
bool note_use(Books& books, const Sequence& sequence, bool whole) {
  const auto [device, host, stored] = sequence.reused;
  PageDirectory& pages = books.pages;
  if (whole || device + host) {
    const int size = books.layout.block_tokens, blocks = (device + host + stored + size - 1) / size;
    pages.reuse_log.note(pages.tree, sequence.tip, whole ? UINT32_MAX : blocks);
  }
  for (int group : books.layout.encoder_groups) {
    const std::vector<PageId>& held = sequence.holdings[group].pages;
    if (!held.empty()) pages.reuse_log.note(pages.tree, pages[held.back()].node, UINT32_MAX);
  }
  return !pages.reuse_log.empty();
}

}  // namespace

void bind_transfers(nb::class_<Books>& books) {
  nb::class_<Hashing>(books, "Hashing").def("run", &Hashing::run, WithoutGil());
  books
      .def_prop_ro("has_unstored",
                   [](const Books& self) { return !self.pages.write_queue.empty(); })
      .def_prop_ro("skipped_writes",
                   [](const Books& self) { return self.pages.write_queue.skipped; })
      .def_prop_ro("quiet", on(&Books::transfers, &Transfers::quiet))
      .def("open_fence", on(&Books::transfers, &Transfers::open_fence))
      .def("running", on(&Books::transfers, &Transfers::running))
      .def("finish", &Books::finish)
      .def("take_writes", &take_writes)
      .def("take_orders", &take_orders)
      .def_prop_ro("cannot_zero", on(&Books::transfers, &Transfers::cannot_zero))
      .def("slots_to_load",
           [](Books& self, Sequence& sequence) {
             return slot_arrays(self, self.keys.pages_to_load(sequence));
           })
      .def("own_slots",
           [](Books& self, Sequence& sequence, nb::bytes secret, int tokens) {
             return slot_arrays(self, self.keys.own_pages(sequence, text(secret), tokens));
           })
      .def("disk_lags", &disk_lags)
      .def("set_disk_size",
           [](Books& self, int64_t bytes) { self.pages.policy->set_disk_bytes(bytes); })
      .def("queue_all_for_stores", on(&Books::pages, &PageDirectory::queue_all_for_stores))
      .def("note_use", &note_use)
      .def("queue_used_for_stores", on(&Books::pages, &PageDirectory::queue_used_for_stores))
      .def("begin_hashing", on(&Books::keys, &KeyChain::begin_hashing))
      .def("end_hashing", on(&Books::keys, &KeyChain::end_hashing))
      .def("set_shedding", on(&Books::pages, &PageDirectory::set_shedding))
      .def("block_keys",
           [](Books& self, Sequence& sequence, int blocks) {
             return key_array(self.keys.block_keys(sequence, blocks));
           })
      .def("encoder_keys",
           [](Books& self, const Sequence& sequence) {
             return key_array(self.keys.encoder_keys(sequence));
           })
      .def("fingerprint", [](Books& self, Sequence& sequence) {
        return nb::bytes(self.keys.fingerprint(sequence).data(), sizeof(Key));
      });
}

}  // namespace kvflow
