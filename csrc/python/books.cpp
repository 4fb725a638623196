// kvflow._native.core; kvflow/_native/core.pyi describes it.
#include "books/books.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "python/read_tokens.h"
#include "tables/tables.h"

namespace nb = nanobind;

namespace kvflow {
namespace {

constexpr size_t kOutputRoom = 1024;

// Sequences that are stepped together.
struct RowList {
  std::vector<std::shared_ptr<Sequence>> owned;
  std::vector<Sequence*> rows;
};

template <class T, class Item>
auto to_array(std::vector<Item> items, size_t columns = 0) {
  auto* kept = new std::vector<Item>(std::move(items));
  if (kept->empty()) kept->reserve(1);
  nb::capsule owner(kept,
                    [](void* held) noexcept { delete static_cast<std::vector<Item>*>(held); });
  size_t shape[] = {kept->size(), columns};
  return nb::ndarray<nb::numpy, T>(reinterpret_cast<T*>(kept->data()), columns ? 2 : 1, shape,
                                   owner)
      .cast();
}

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

std::string text(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void raise(const char* name, const std::string& message) {
  PyErr_SetString(nb::module_::import_("kvflow.errors").attr(name).ptr(), message.c_str());
}

// One count for all rows, or one each.
std::vector<int> read_counts(nb::handle counts, size_t rows) {
  std::vector<int> read;
  if (PyLong_Check(counts.ptr()) || !PySequence_Check(counts.ptr())) {
    Py_ssize_t count = PyBool_Check(counts.ptr()) ? -1 : PyNumber_AsSsize_t(counts.ptr(), nullptr);
    PyErr_Clear();
    if (count < 0) throw InvalidArgument("a count of tokens must be a whole number, 0 or more");
    read.assign(rows, static_cast<int>(std::min<Py_ssize_t>(count, INT32_MAX)));
    return read;
  }
  read_integers(counts, "counts", read);
  if (read.size() != rows) {
    throw InvalidArgument("got " + std::to_string(read.size()) + " counts for " +
                          std::to_string(rows) + " rows; give one for each row");
  }
  return read;
}

std::vector<Token> read_step_tokens(nb::handle source, std::span<const int> counts) {
  std::vector<Token> tokens;
  read_integers(source, "tokens", tokens);
  int64_t expected = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  if (std::ssize(tokens) != expected) {
    throw InvalidArgument("got " + std::to_string(tokens.size()) + " tokens where the rows take " +
                          std::to_string(expected) +
                          "; give one for each row, or say how many with counts");
  }
  return tokens;
}

Outcome reserve(Books& books, Rows rows, nb::handle counts) {
  try {
    return books.reserve(rows, read_counts(counts, rows.size()));
  } catch (const PastLimit& error) {
    const Sequence& sequence = *rows[error.row];
    raise("RequestTooLargeError", "cannot reserve " + std::to_string(error.count) +
                                      " tokens past the " + std::to_string(sequence.committed) +
                                      " committed: the request's limit is " +
                                      std::to_string(sequence.max_reserved) +
                                      "; ask for more max_new_tokens when acquiring");
    throw nb::python_error();
  }
}

std::vector<int> commit(Books& books, Rows rows, std::span<const int> counts, const Tokens* tokens,
                        uint32_t fence, bool publish) {
  books.check_commit(rows, counts, tokens);
  return books.commit(rows, counts, tokens, Ticket{fence}, publish);
}

nb::list event_list(const std::vector<BlockEvent>& events) {
  nb::list listed;
  for (const BlockEvent& event : events) {
    listed.append(nb::make_tuple(
        event.stored, static_cast<int>(event.tier), event.group, event.hash, event.parent_hash,
        nb::bytes(event.tokens.data(), event.tokens.size() * sizeof(Token)),
        nb::bytes(event.scope.data(), event.scope.size())));
  }
  return listed;
}

void bind_values(nb::module_& module) {
  nb::enum_<Outcome>(module, "Outcome")
      .value("DONE", Outcome::kDone)
      .value("BUSY", Outcome::kBusy)
      .value("NO_ROOM", Outcome::kNoRoom);
  nb::class_<Group>(module, "Group").def(nb::init<int64_t, int, int, bool>());
  nb::class_<Geometry>(module, "Geometry").def(nb::init<int, int64_t, std::vector<int>>());
  nb::class_<Settings>(module, "Settings")
      .def(
          nb::init<int, int, std::vector<Group>, Geometry, Geometry, int64_t, bool, std::string>());

  nb::class_<Sequence>(module, "Sequence")
      .def_prop_ro(
          "scope",
          [](const Sequence& self) { return nb::bytes(self.scope.data(), self.scope.size()); })
      .def_ro("prompt_length", &Sequence::prompt_length)
      .def_ro("max_committed", &Sequence::max_committed)
      .def_ro("committed", &Sequence::committed)
      .def_ro("reserved", &Sequence::reserved)
      .def_ro("reused", &Sequence::reused)
      .def_ro("filled", &Sequence::filled)
      .def_rw("running", &Sequence::running)
      .def_rw("publishing", &Sequence::publishing)
      .def_rw("read_only", &Sequence::read_only)
      .def_prop_ro("known", &Sequence::known)
      .def_prop_ro("on_device",
                   [](const Sequence& self) { return self.residence == Residence::kDevice; })
      .def_prop_ro("on_host",
                   [](const Sequence& self) { return self.residence == Residence::kHost; })
      .def_prop_ro("needs_loads", [](const Sequence& self) { return !self.to_load.empty(); })
      .def_prop_rw(
          "fence", [](const Sequence& self) { return static_cast<uint32_t>(self.fence); },
          [](Sequence& self, uint32_t fence) { self.fence = Ticket{fence}; })
      .def("held",
           [](const Sequence& self) {
             std::vector<int> counts;
             for (const Holding& holding : self.holdings) counts.push_back(holding.count);
             return counts;
           })
      .def("page_table",
           [](const Sequence& self, int group) {
             return to_array<const int32_t>(self.holdings.at(group).slots);
           })
      .def("start_at",
           [](Sequence& self, int committed, int reserved) {
             self.committed = committed, self.reserved = reserved, self.step = reserved - committed;
           })
      .def("make_dummy",
           [](Sequence& self, int prompt_length) {
             self.dummy = true, self.publishing = false, self.prompt_length = prompt_length;
           })
      .def("set_stored",
           [](Sequence& self, nb::ndarray<const bool, nb::ndim<1>, nb::c_contig> found) {
             self.stored.assign(found.data(), found.data() + found.size());
           });

  nb::class_<RowList>(module, "Rows")
      .def("__init__",
           [](RowList* self, std::vector<std::shared_ptr<Sequence>> owned) {
             new (self) RowList{std::move(owned), {}};
             for (const auto& sequence : self->owned) self->rows.push_back(sequence.get());
           })
      .def("first_not_running",
           [](const RowList& self) {
             auto found = std::ranges::find(self.rows, false, &Sequence::running);
             return found == self.rows.end() ? -1 : found - self.rows.begin();
           })
      .def("committed",
           [](const RowList& self) {
             std::vector<int> positions;
             for (const Sequence* row : self.rows) positions.push_back(row->committed);
             return to_array<int32_t>(std::move(positions));
           })
      .def("steps",
           [](const RowList& self) {
             std::vector<int> steps;
             for (const Sequence* row : self.rows) steps.push_back(row->step);
             return to_array<int32_t>(std::move(steps));
           })
      .def("measure", [](const RowList& self, int group) {
        auto [rows, tokens, blocks] = KernelTables::measure(self.rows, group);
        return std::array{rows, tokens, blocks};
      });

  nb::class_<KernelTables>(module, "KernelTables")
      .def("__init__",
           [](KernelTables* self, int group, bool recurrent, int block_tokens, bool packed,
              std::array<int64_t, 3> limit) {
             new (self) KernelTables(group, recurrent, block_tokens, packed,
                                     {limit[0], limit[1], limit[2]});
           })
      .def("offsets",
           [](const KernelTables& self) {
             std::vector<int64_t> offsets;
             for (int field = 0; field <= KernelTables::kEnd; ++field)
               offsets.push_back(self.offset(KernelTables::Field(field)));
             return offsets;
           })
      .def("update", [](KernelTables& self, const RowList& rows,
                        nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig> buffer) {
        if (static_cast<int64_t>(buffer.size()) < self.offset(KernelTables::kEnd))
          throw InvalidArgument("the tables' buffer is too small");
        return to_array<int64_t>(self.update(rows.rows, buffer.data()), 2);
      });
}

void bind_requests(nb::class_<Books>& books) {
  books
      .def(
          "open",
          [](Books& self, nb::bytes scope, nb::handle prompt,
             std::vector<std::pair<int, nb::bytes>> media, int max_committed, int max_reserved) {
            std::vector<Token> tokens;
            // With room for some output, so that the first decode step does not copy the prompt.
            tokens.reserve(std::min<size_t>(max_committed, nb::len_hint(prompt) + kOutputRoom));
            read_integers(prompt, "the prompt", tokens);
            std::vector<MediaItem> items;
            for (const auto& [start, digest] : media)
              items.push_back({start, sha256(digest.data(), digest.size())});
            return self.open(text(scope), std::move(tokens), items, max_committed, max_reserved);
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("release", &Books::release)
      .def("vacate", &Books::vacate)
      .def("restart", &Books::restart)
      .def("promise", &Books::promise)
      .def("waiting", &Books::waiting)
      .def("damaged", &Books::damaged)
      .def("probe", &Books::probe)
      .def("keep", &Books::keep)
      .def("admit", &Books::admit)
      .def("admit_blank", &Books::admit_blank)
      .def("admit_fork", &Books::admit_fork)
      .def("admit_from_host", &Books::admit_from_host)
      .def("arrive", &Books::arrive)
      .def("salvage",
           [](Books& self, Sequence& sequence,
              nb::ndarray<const bool, nb::ndim<1>, nb::c_contig> loaded) {
             self.salvage(sequence, {loaded.data(), loaded.size()});
           })
      .def("lend",
           [](Books& self, Sequence& sequence) {
             return static_cast<uint32_t>(self.hold_pages(sequence, false));
           })
      .def("hold_pages",
           [](Books& self, Sequence& sequence, bool awaited) {
             return static_cast<uint32_t>(self.hold_pages(sequence, awaited));
           })
      .def("await_fence", [](Books& self, Sequence& sequence,
                             uint32_t ticket) { self.await_fence(sequence, Ticket{ticket}); })
      .def("busy", &Books::busy)
      .def("start_spill", &Books::start_spill)
      .def("finish_spill", &Books::finish_spill)
      .def("cancel_spill", &Books::cancel_spill)
      .def("snapshot_position", &Books::snapshot_position)
      .def(
          "reserve",
          [](Books& self, const RowList& rows, nb::handle counts) {
            return reserve(self, rows.rows, counts);
          },
          nb::arg(), nb::arg().none())
      .def(
          "commit",
          [](Books& self, const RowList& rows, nb::handle source, nb::handle counts, uint32_t fence,
             bool publish) {
            std::vector<Token> tokens;
            std::vector<int> read;
            if (counts.is_none()) {
              read_integers(source, "tokens", tokens);
              read.assign(rows.rows.size(), tokens.size());
            } else {
              read = read_counts(counts, rows.rows.size());
              tokens = read_step_tokens(source, read);
            }
            Tokens view(tokens);
            return commit(self, rows.rows, read, &view, fence, publish);
          },
          nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg())
      .def(
          "advance",
          [](Books& self, const RowList& rows, nb::handle counts, uint32_t fence) {
            return commit(self, rows.rows, read_counts(counts, rows.rows.size()), nullptr, fence,
                          true);
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def(
          "supply",
          [](Books& self, const RowList& rows, nb::handle starts, nb::handle counts,
             nb::handle source) {
            std::vector<int> read = read_counts(counts, rows.rows.size());
            self.supply(rows.rows, read_counts(starts, rows.rows.size()), read,
                        read_step_tokens(source, read));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("block_keys", [](Books& self, Sequence& sequence,
                            int blocks) { return key_array(self.block_keys(sequence, blocks)); })
      .def("pages_to_load",
           [](Books& self, Sequence& sequence) {
             return range_arrays(self.pages_to_load(sequence));
           })
      .def("own_pages",
           [](Books& self, Sequence& sequence, nb::bytes secret, int tokens) {
             return range_arrays(self.own_pages(sequence, text(secret), tokens));
           })
      .def("fingerprint", [](Books& self, Sequence& sequence) {
        return nb::bytes(self.fingerprint(sequence).data(), sizeof(Key));
      });
}

void bind_transfers(nb::class_<Books>& books) {
  books
      .def_prop_ro("has_work",
                   [](const Books& self) {
                     return self.pages.has_started() || self.pages.has_unstored() ||
                            !self.pages.events.empty();
                   })
      .def_prop_ro("has_unstored", [](const Books& self) { return self.pages.has_unstored(); })
      .def_prop_ro("skipped_writes", [](const Books& self) { return self.pages.skipped_writes; })
      .def_prop_ro("quiet", [](const Books& self) { return self.pages.quiet(); })
      .def("open_fence", [](Books& self) { return static_cast<uint32_t>(self.pages.open_fence()); })
      .def("running",
           [](const Books& self, uint32_t ticket) { return self.pages.running(Ticket{ticket}); })
      .def("finish", [](Books& self, uint32_t ticket,
                        bool succeeded) { self.pages.finish(Ticket{ticket}, succeeded); })
      .def("take_copies",
           [](Books& self, uint64_t device, uint64_t host) {
             const uint64_t base[] = {device, host};
             nb::list batches;
             for (Ticket ticket : self.pages.take_started()) {
               const Transfer& transfer = self.pages.transfer(ticket);
               Tier from = transfer.job == Job::kHostToDevice ? kHost : kDevice;
               Tier to = transfer.job == Job::kDeviceToHost ? kHost : kDevice;
               std::vector<std::array<uint64_t, 3>> spans;
               uint64_t total = 0;
               for (auto [source, destination] : transfer.pages) {
                 uint64_t bytes = self.pages.bytes(source);
                 spans.push_back({base[from] + self.pages.offset(source, from),
                                  base[to] + self.pages.offset(destination, to), bytes});
                 total += bytes;
               }
               batches.append(nb::make_tuple(static_cast<uint32_t>(ticket),
                                             static_cast<int>(transfer.job),
                                             to_array<uint64_t>(std::move(spans), 3), total));
             }
             return batches;
           })
      .def("take_unstored",
           [](Books& self, int64_t max_bytes) -> nb::object {
             Ticket ticket = self.pages.take_unstored(max_bytes);
             if (ticket == kNoTicket) return nb::none();
             const Transfer& transfer = self.pages.transfer(ticket);
             Tier tier = transfer.job == Job::kStoreFromHost ? kHost : kDevice;
             std::vector<PageRange> ranges;
             std::vector<uint64_t> depths;
             std::vector<double> times;
             for (auto [id, same] : transfer.pages) {
               ranges.push_back(
                   {self.page_key(id), self.pages.offset(id, tier), self.pages.bytes(id)});
               depths.push_back(self.pages.tree[self.pages[id].node].depth);
               float lag = self.pages.adaptive ? self.pages.adaptive->disk_lag(id) : 0;
               times.push_back(double{self.pages[id].used_at} - lag);
             }
             return nb::make_tuple(static_cast<uint32_t>(ticket), tier == kHost,
                                   range_arrays(ranges), to_array<double>(std::move(times)),
                                   to_array<uint64_t>(std::move(depths)));
           })
      .def("set_disk_size",
           [](Books& self, int64_t bytes) {
             if (self.pages.adaptive) self.pages.adaptive->set_disk_bytes(bytes);
           })
      .def("disk_lags",
           [](Books&, const Sequence& sequence, int blocks) {
             std::vector<double> lags;
             for (int block = 0; block < blocks; ++block)
               lags.push_back(Adaptive::disk_lag(sequence, block));
             return to_array<double>(std::move(lags));
           })
      .def("queue_all_for_stores", [](Books& self) { self.pages.queue_all_for_stores(); })
      .def("set_shedding", [](Books& self, bool shedding) { self.pages.set_shedding(shedding); });
}

void bind_tiers(nb::class_<Books>& books) {
  books.def("clear", &Books::clear)
      .def("audit", &Books::audit)
      .def_ro("shortfall", &Books::shortfall)
      .def_prop_rw(
          "now", [](const Books& self) { return self.pages.now; },
          [](Books& self, float now) { self.pages.now = now; })
      .def("slack",
           [](const Books& self, const Promise& more) {
             if (more.size() != self.pages.groups.size())
               throw InvalidArgument("one count per group is needed");
             return self.pages.ledger.slack(more);
           })
      .def("promised", [](const Books& self) { return self.pages.ledger.demand; })
      .def("set_limit",
           [](Books& self, int tier, int slabs) { self.pages.set_limit(Tier(tier), slabs); })
      .def("vacate_end", [](Books& self, int tier) { return self.pages.vacate(Tier(tier)); })
      .def("usage",
           [](const Books& self, int tier, int group) {
             const Counters& counted = self.pages.counters[tier].at(group);
             return nb::make_tuple(self.pages.pool(Tier(tier)).used(group),
                                   self.pages.in_use(Tier(tier), group), counted.evictions,
                                   counted.eviction_age, counted.copied_in);
           })
      .def("start_events", [](Books& self) { self.pages.start_events(); })
      .def("stop_events", [](Books& self) { self.pages.stop_events(); })
      .def("take_events",
           [](Books& self) { return event_list(std::exchange(self.pages.events, {})); })
      .def("all_blocks", [](const Books& self) { return event_list(self.pages.all_blocks()); });
}

}  // namespace

void bind_core(nb::module_ module) {
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const InvalidArgument& cause) {
      raise("InvalidArgumentError", cause.what());
    } catch (const AuditFailure& cause) {
      raise("AuditError", cause.what());
    }
  });
  bind_values(module);
  module.def(
      "read_tokens",
      [](nb::handle source) {
        std::vector<Token> tokens;
        read_integers(source, "tokens", tokens);
        return to_array<int32_t>(std::move(tokens));
      },
      nb::arg().none());
  module.def(
      "read_counts",
      [](nb::handle counts, size_t rows) { return to_array<int32_t>(read_counts(counts, rows)); },
      nb::arg().none(), nb::arg());
  nb::class_<Books> books(module, "Books");
  books.def(nb::init<const Settings&>());
  bind_requests(books);
  bind_transfers(books);
  bind_tiers(books);
}

}  // namespace kvflow
