// The tokens that requests have generated, so that a step's samples reach them in one call.
#include <algorithm>

#include "python/core.h"
#include "python/read_tokens.h"

namespace kvflow {
namespace {

struct Output {
  Output(int64_t limit, nb::handle stop_tokens) : limit(limit) {
    read_integers(stop_tokens, "stop_tokens", stops);
    std::ranges::sort(stops);
  }

  int64_t left() const { return limit - std::ssize(tokens); }
  bool stopped() const {
    return !tokens.empty() && std::ranges::binary_search(stops, tokens.back());
  }

  std::vector<Token> tokens;
  int64_t limit;
  bool closed = false;   // It takes no more tokens.
  bool awaited = false;  // Someone is to be told of the next one.
  TokenList stops;
};

Token token_at(const Output& output, int64_t index) {
  return output.tokens.at(index < 0 ? index + std::ssize(output.tokens) : index);
}

using Places = std::vector<size_t>;

// Returns the places of those that were awaited, and of those that this completes.
std::pair<Places, Places> append_each(const nb::list& outputs, nb::handle source) {
  TokenList tokens;
  read_integers(source, "tokens", tokens);
  if (tokens.size() != outputs.size()) throw InvalidArgument("give one token for each output");
  Places awaited, complete;
  for (size_t place = 0; place < tokens.size(); ++place) {
    auto& output = nb::cast<Output&>(nb::handle(PyList_GET_ITEM(outputs.ptr(), place)));
    if (output.closed) continue;
    output.tokens.push_back(tokens[place]);
    if (std::exchange(output.awaited, false)) awaited.push_back(place);
    if (!output.left() || output.stopped()) complete.push_back(place);
  }
  return {std::move(awaited), std::move(complete)};
}

Places one_short(const nb::list& outputs) {
  Places places;
  for (size_t place = 0; nb::handle output : outputs) {
    if (nb::cast<const Output&>(output).left() == 1) places.push_back(place);
    ++place;
  }
  return places;
}

}  // namespace

void bind_outputs(nb::module_& module) {
  nb::class_<Output>(module, "Output")
      .def(nb::init<int64_t, nb::handle>(), nb::arg(), nb::arg().none())
      .def("__len__", [](const Output& self) { return self.tokens.size(); })
      .def("__getitem__", &token_at)
      .def("tolist", [](const Output& self) { return self.tokens; })
      .def("await_next", [](Output& self) { self.awaited = true; })
      .def("close", [](Output& self) { self.closed = true; })
      .def_prop_ro("left", &Output::left)
      .def_prop_ro("stopped", &Output::stopped)
      .def_prop_ro("can_stop", [](const Output& self) { return !self.stops.empty(); });
  module.def("append_each", &append_each);
  module.def("one_short", &one_short);
}

}  // namespace kvflow
