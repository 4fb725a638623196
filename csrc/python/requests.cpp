// A request's way in and out.
#include "python/core.h"
#include "python/read_tokens.h"

namespace kvflow {
namespace {

constexpr size_t kOutputRoom = 1024;

std::shared_ptr<Sequence> open(Books& books, nb::bytes scope, nb::handle prompt,
                               std::vector<std::pair<int, nb::bytes>> media, int max_committed,
                               int max_reserved) {
  // With room for some output, so that the first decode step does not copy the prompt.
  TokenList tokens = books.sequences.spare_tokens.take(
      std::min<size_t>(max_committed, nb::len_hint(prompt) + kOutputRoom));
  read_integers(prompt, "the prompt", tokens);
  std::vector<MediaItem> items;
  for (const auto& [start, digest] : media) items.push_back({start, text(digest)});
  return books.sequences.open(text(scope), std::move(tokens), items, max_committed, max_reserved);
}

// If it waits for nothing. Returns its tokens from the device and from the host, or else None.
nb::object arrive_at_once(Books& books, Sequence& sequence) {
  if (!sequence.to_load.empty() || books.sequences.waiting(sequence) ||
      books.sequences.damaged(sequence))
    return nb::none();
  books.admission.arrive(sequence, true);
  return nb::make_tuple(sequence.reused[kDevice], sequence.reused[kHost]);
}

void keep_loaded(Books& books, Sequence& sequence,
                 nb::ndarray<const bool, nb::ndim<1>, nb::c_contig> loaded) {
  books.admission.keep_loaded(sequence, {loaded.data(), loaded.size()});
}

}  // namespace

void bind_requests(nb::module_& module, nb::class_<Books>& books) {
  static PyGetSetDef fields[] = {
      quick_field<Sequence, &Sequence::prompt_length>("prompt_length"),
      quick_field<Sequence, &Sequence::max_committed>("max_committed"),
      quick_field<Sequence, &Sequence::committed>("committed"),
      quick_field<Sequence, &Sequence::running, &Sequence::set_running>("running"),
      {}};
  static PyType_Slot slots[] = {{Py_tp_getset, fields}, {}};
  nb::class_<Sequence>(module, "Sequence", nb::type_slots(slots))
      .def_prop_rw(
          "scope",
          [](const Sequence& self) { return nb::bytes(self.scope.data(), self.scope.size()); },
          [](Sequence& self, nb::bytes scope) { self.set_scope(text(scope)); })
      .def_ro("reserved", &Sequence::reserved)
      .def_ro("blocks", &Sequence::blocks)
      .def_prop_rw(
          "encoder_length", [](const Sequence& self) { return self.encoder.length; },
          [](Sequence& self, int length) { self.encoder.length = length; })
      .def_prop_ro("needs_encoder",
                   [](const Sequence& self) {
                     return self.encoder.length &&
                            !Position{self.committed, 1, self.encoder}.encoded();
                   })
      .def_ro("reused", &Sequence::reused)
      .def_ro("filled", &Sequence::filled)
      .def_rw("publishing", &Sequence::publishing)
      .def_rw("read_only", &Sequence::read_only)
      .def_prop_ro("known", &Sequence::known)
      .def_prop_ro("on_device",
                   [](const Sequence& self) { return self.residence == Residence::kDevice; })
      .def_prop_ro("on_host",
                   [](const Sequence& self) { return self.residence == Residence::kHost; })
      .def_prop_ro("needs_loads", [](const Sequence& self) { return !self.to_load.empty(); })
      .def_rw("fence", &Sequence::fence)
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
      .def("set_encoder_stored",
           [](Sequence& self, nb::ndarray<const bool, nb::ndim<1>, nb::c_contig> found) {
             self.encoder_stored.assign(found.data(), found.data() + found.size());
           })
      .def("set_stored",
           [](Sequence& self, nb::ndarray<const bool, nb::ndim<1>, nb::c_contig> found) {
             self.stored.assign(found.data(), found.data() + found.size());
           });

  books.def("open", &open, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("release", &Books::release)
      .def("probe", &Books::probe)
      .def("has_encoder",
           [](const Books& self, const Sequence& sequence) {
             return !sequence.encoder.length || match_encoder(self.pages, sequence, false).encoded;
           })
      .def("keep", &Books::keep)
      .def("vacate", on(&Books::sequences, &Sequences::vacate))
      .def("restart", on(&Books::sequences, &Sequences::restart))
      .def("promise", on(&Books::sequences, &Sequences::promise))
      .def("await_fence", on(&Books::sequences, &Sequences::await_fence))
      .def("hold_pages", on(&Books::sequences, &Sequences::hold_pages))
      .def("waiting", on(&Books::sequences, &Sequences::awaited))
      .def("busy", on(&Books::sequences, &Sequences::busy))
      .def("damaged", on(&Books::sequences, &Sequences::damaged))
      .def("start_spill", on(&Books::sequences, &Sequences::start_spill))
      .def("finish_spill", on(&Books::sequences, &Sequences::finish_spill))
      .def("cancel_spill", on(&Books::sequences, &Sequences::cancel_spill))
      .def("admit", on(&Books::admission, &Admission::admit))
      .def("admit_blank", on(&Books::admission, &Admission::admit_blank))
      .def("admit_fork", on(&Books::admission, &Admission::admit_fork))
      .def("admit_from_host", on(&Books::admission, &Admission::admit_from_host))
      .def("arrive", on(&Books::admission, &Admission::arrive))
      .def("arrive_at_once", &arrive_at_once)
      .def("keep_loaded", &keep_loaded)
      .def("in_the_way", on(&Books::sequences, &Sequences::in_the_way));
}

}  // namespace kvflow
