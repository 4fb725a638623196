#pragma once

#include <nanobind/nanobind.h>

#include "index/types.h"

namespace kvflow {

// Reads a list, a tuple, an array or any buffer of integers from 0 to 2^31 - 1. `what` names the
// argument in errors, which never show a value: prompts are private.
void read_integers(nanobind::handle source, const char* what, TokenList& out);
// Whether it is a plain list of the first one or more of these. Nothing need be copied then.
bool is_list_of_first(nanobind::handle source, Tokens expected);

}  // namespace kvflow
