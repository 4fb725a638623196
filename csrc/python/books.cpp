// The books' settings, errors, tiers and events.
#include <chrono>

#include "kinds/kinds.h"
#include "python/core.h"

namespace kvflow {
namespace {

void raise(const char* name, const std::string& message) {
  PyErr_SetString(nb::module_::import_("kvflow.errors").attr(name).ptr(), message.c_str());
}

nb::list event_list(const std::vector<BlockRun>& runs) {
  nb::list listed;
  for (const BlockRun& run : runs) {
    auto hashes = nb::steal<nb::tuple>(PyTuple_New(run.hashes.size()));
    if (!hashes.is_valid()) throw nb::python_error();
    for (size_t at = 0; at < run.hashes.size(); ++at)
      PyTuple_SET_ITEM(hashes.ptr(), at, nb::int_(run.hashes[at]).release().ptr());
    nb::list media;
    for (const auto& [start, label] : run.media)
      media.append(nb::make_tuple(start, nb::bytes(label.data(), label.size())));
    listed.append(nb::make_tuple(run.stored, run.tier, run.group, hashes, run.parent_hash,
                                 nb::bytes(run.tokens.data(), run.tokens.size() * sizeof(Token)),
                                 nb::bytes(run.scope.data(), run.scope.size()), media));
  }
  return listed;
}

void bind_settings(nb::module_& module) {
  nb::enum_<Outcome>(module, "Outcome")
      .value("DONE", Outcome::kDone)
      .value("BUSY", Outcome::kBusy)
      .value("NO_ROOM", Outcome::kNoRoom);
  nb::class_<LayerKind>(module, "LayerKind");
  nb::class_<FullAttention, LayerKind>(module, "FullAttention").def(nb::init());
  nb::class_<SlidingWindow, LayerKind>(module, "SlidingWindow").def(nb::init<int, int>());
  nb::class_<RecurrentState, LayerKind>(module, "RecurrentState")
      .def(nb::init<int>(), nb::arg("drafts") = 0);
  nb::class_<ChunkedAttention, LayerKind>(module, "ChunkedAttention").def(nb::init<int>());
  nb::class_<CrossAttention, LayerKind>(module, "CrossAttention").def(nb::init());
  nb::class_<Group>(module, "Group").def(nb::init<int64_t, std::shared_ptr<LayerKind>>());
  nb::class_<Geometry>(module, "Geometry")
      .def(nb::init<int, int64_t, std::vector<int>>())
      .def_static("partitioned", &Geometry::partitioned);
  nb::class_<Settings>(module, "Settings")
      .def(nb::init<int, int, std::vector<Group>, Geometry, Geometry, int64_t, bool, std::string,
                    bool>());
}

// The clock of `time.monotonic`.
double read_clock(Books& books) {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  books.pages.now = now.count() - books.epoch;
  return now.count();
}

void bind_tiers(nb::class_<Books>& books) {
  books.def("clear", &Books::clear)
      .def("sweep", on(&Books::pages, &PageDirectory::sweep))
      .def("audit", &Books::audit)
      .def_prop_ro("shortfall", [](const Books& self) { return self.pages.ledger.shortfall; })
      .def_prop_rw(
          "now", [](const Books& self) { return self.pages.now; },
          [](Books& self, float now) { self.pages.now = now; })
      .def("read_clock", &read_clock)
      .def_rw("epoch", &Books::epoch)
      .def("slack",
           [](const Books& self, const Promise& more) {
             if (more.size() != self.layout.groups.size())
               throw InvalidArgument("one count per group is needed");
             return self.pages.ledger.slack(more);
           })
      .def("promised", [](const Books& self) { return self.pages.ledger.demand; })
      .def("set_limit", on(&Books::allocator, &Allocator::set_limit))
      .def("vacate_end", on(&Books::allocator, &Allocator::vacate_end))
      .def("usage",
           [](const Books& self, Tier tier, int group) {
             const Counters& counted = self.pages.counters[tier].at(group);
             return nb::make_tuple(self.pages.pools[tier].used(group) - counted.spares,
                                   counted.in_use - counted.spares, counted.evictions,
                                   counted.eviction_age, counted.copied_in);
           })
      .def("start_events", [](Books& self) { self.pages.events.set_active(true); })
      .def("stop_events", [](Books& self) { self.pages.events.set_active(false); })
      .def("take_events", [](Books& self) { return event_list(self.pages.events.take()); })
      .def("all_blocks",
           [](const Books& self) { return event_list(self.pages.events.all_blocks()); });
}

}  // namespace

void bind_core(nb::module_ module) {
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const InvalidArgument& cause) {
      raise("InvalidArgumentError", cause.what());
    } catch (const RequestTooLarge& cause) {
      raise("RequestTooLargeError", cause.what());
    } catch (const AuditFailure& cause) {
      raise("AuditError", cause.what());
    }
  });
  bind_settings(module);
  static PyGetSetDef fields[] = {quick_field<Books, &Books::has_work>("has_work"), {}};
  static PyType_Slot slots[] = {{Py_tp_getset, fields}, {}};
  nb::class_<Books> books(module, "Books", nb::type_slots(slots));
  books.def(nb::init<const Settings&>());
  bind_requests(module, books);
  bind_steps(module, books);
  bind_transfers(books);
  bind_tiers(books);
  bind_eviction(books);
}

}  // namespace kvflow
