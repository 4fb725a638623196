// A batch's rows, its steps and its kernel tables.
#include <numeric>

#include "python/core.h"
#include "python/read_tokens.h"
#include "tables/tables.h"

namespace kvflow {
namespace {

// Sequences that are stepped together.
struct RowList {
  explicit RowList(const nb::list& sequences) : owners(sequences) {
    rows.reserve(owners.size());
    for (nb::handle one : owners) rows.push_back(&nb::cast<Sequence&>(one));
  }

  // Or -1.
  int64_t first_not_running() {
    if (all_ran_at == Sequence::stops) return -1;
    auto found = std::ranges::find(rows, false, &Sequence::running);
    if (found != rows.end()) return found - rows.begin();
    all_ran_at = Sequence::stops;
    return -1;
  }

  nb::tuple owners;
  std::vector<Sequence*> rows;
  std::optional<uint64_t> all_ran_at;
};

// The places of `now` that held another object, or none, in `before`. No object is read.
std::vector<size_t> new_places(const nb::list& before, const nb::list& now) {
  std::vector<size_t> places;
  for (size_t place = 0; place < now.size(); ++place) {
    if (place >= before.size() ||
        PyList_GET_ITEM(before.ptr(), place) != PyList_GET_ITEM(now.ptr(), place))
      places.push_back(place);
  }
  return places;
}

template <int Sequence::* field>
nb::object column(const RowList& list) {
  std::vector<int> values;
  for (const Sequence* row : list.rows) values.push_back(row->*field);
  return to_array<int32_t>(std::move(values));
}

// One count for all rows, or one each.
TokenList read_counts(nb::handle counts, size_t rows) {
  TokenList read;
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

TokenList read_step_tokens(nb::handle source, std::span<const int> counts) {
  TokenList tokens;
  read_integers(source, "tokens", tokens);
  int64_t expected = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  if (std::ssize(tokens) != expected) {
    throw InvalidArgument("got " + std::to_string(tokens.size()) + " tokens where the rows take " +
                          std::to_string(expected) +
                          "; give one for each row, or say how many with counts");
  }
  return tokens;
}

Outcome reserve(Books& books, const RowList& list, nb::handle counts) {
  return books.steps.reserve(list.rows, read_counts(counts, list.rows.size()));
}

Outcome reserve_one(Books& books, Sequence* sequence, nb::handle count) {
  return books.steps.reserve({&sequence, 1}, read_counts(count, 1));
}

// To the books, a null pointer stands for ids that are still to come.
const Token* start_of(Tokens tokens) {
  static constexpr Token kNone = 0;
  return tokens.empty() ? &kNone : tokens.data();
}

std::vector<int> commit(Books& books, const RowList& list, nb::handle source, nb::handle counts,
                        Ticket fence, bool publish) {
  const TokenList read = read_counts(counts, list.rows.size());
  return books.steps.commit(list.rows, read, start_of(read_step_tokens(source, read)), fence,
                            publish);
}

bool commit_one(Books& books, Sequence* sequence, nb::handle source, Ticket fence, bool publish) {
  TokenList read;
  Tokens tokens =
      Tokens(sequence->tokens).subspan(std::min(sequence->committed, sequence->known()));
  if (is_list_of_first(source, tokens))
    tokens = tokens.first(nb::len(source));
  else
    read_integers(source, "tokens", read), tokens = read;
  const int count = tokens.size();
  return !books.steps.commit({&sequence, 1}, {&count, 1}, start_of(tokens), fence, publish).empty();
}

std::vector<int> advance(Books& books, const RowList& list, nb::handle counts, Ticket fence) {
  return books.steps.commit(list.rows, read_counts(counts, list.rows.size()), nullptr, fence, true);
}

void supply(Books& books, const RowList& list, nb::handle starts, nb::handle counts,
            nb::handle source) {
  TokenList read = read_counts(counts, list.rows.size());
  books.steps.supply(list.rows, read_counts(starts, list.rows.size()), read,
                     read_step_tokens(source, read));
}

// Until its pages are filled, its caller may be writing through every entry.
nb::object page_table(const Books& books, const Sequence& sequence, int group) {
  std::vector<Slot> slots = sequence.holdings.at(group).slots;
  if (books.null_page_written && sequence.filled)
    std::ranges::replace(slots, 0, sequence.holdings[group].stand_in());
  return to_array<const int32_t>(std::move(slots));
}

}  // namespace

void bind_outputs(nb::module_& module);

void bind_steps(nb::module_& module, nb::class_<Books>& books) {
  bind_outputs(module);
  nb::class_<RowList>(module, "Rows")
      .def(nb::init<const nb::list&>())
      .def("first_not_running", &RowList::first_not_running)
      .def("committed", &column<&Sequence::committed>)
      .def("steps", &column<&Sequence::step>)
      .def("measure", [](const RowList& self, int group) {
        auto [rows, tokens, blocks] = KernelTables::measure(self.rows, group);
        return std::array{rows, tokens, blocks};
      });

  nb::class_<KernelTables>(module, "KernelTables")
      .def("__init__",
           [](KernelTables* self, const Books& books, int group, bool packed,
              std::array<int64_t, 3> limit) {
             new (self)
                 KernelTables(group, books.layout.groups.at(group).kind, books.layout.block_tokens,
                              packed, {limit[0], limit[1], limit[2]});
           })
      .def("offsets",
           [](const KernelTables& self) {
             std::vector<int64_t> offsets;
             for (int field = 0; field <= KernelTables::kEnd; ++field)
               offsets.push_back(self.offset(KernelTables::Field(field)));
             return offsets;
           })
      .def("update", [](KernelTables& self, const RowList& rows,
                        nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig> buffer, bool stand_ins) {
        if (static_cast<int64_t>(buffer.size()) < self.offset(KernelTables::kEnd))
          throw InvalidArgument("the tables' buffer is too small");
        return to_array<int64_t>(self.update(rows.rows, buffer.data(), stand_ins), 2);
      });

  module.def("new_places", &new_places);
  module.def(
      "read_tokens",
      [](nb::handle source) {
        TokenList tokens;
        read_integers(source, "tokens", tokens);
        return to_array<int32_t>(std::move(tokens));
      },
      nb::arg().none());
  module.def(
      "read_counts",
      [](nb::handle counts, size_t rows) { return to_array<int32_t>(read_counts(counts, rows)); },
      nb::arg().none(), nb::arg());
  books.def("reserve", &reserve, nb::arg(), nb::arg().none())
      .def("commit", &commit, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg())
      .def("reserve_one", &reserve_one, nb::arg(), nb::arg().none())
      .def("commit_one", &commit_one, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("advance", &advance, nb::arg(), nb::arg().none(), nb::arg())
      .def("page_table", &page_table)
      .def_rw("null_page_written", &Books::null_page_written)
      .def("supply", &supply, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("snapshot_position", on(&Books::publisher, &Publisher::snapshot_position));
}

}  // namespace kvflow
