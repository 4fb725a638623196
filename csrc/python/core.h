// What the bindings of kvflow._native.core share. kvflow/_native/core.pyi describes the module.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "books/books.h"

namespace nanobind::detail {

// Python sees tickets and tiers as plain numbers.
template <class Enum>
struct number_caster {
  NB_TYPE_CASTER(Enum, const_name("int"))
  bool from_python(handle source, uint8_t, cleanup_list*) noexcept {
    uint32_t number = 0;
    return try_cast(source, number) && (value = static_cast<Enum>(number), true);
  }
  static handle from_cpp(Enum number, rv_policy, cleanup_list*) noexcept {
    return PyLong_FromUnsignedLong(static_cast<uint32_t>(number));
  }
};
template <>
struct type_caster<kvflow::Ticket> : number_caster<kvflow::Ticket> {};
template <>
struct type_caster<kvflow::Tier> : number_caster<kvflow::Tier> {};

}  // namespace nanobind::detail

namespace kvflow {

namespace nb = nanobind;

void bind_requests(nb::module_& module, nb::class_<Books>& books);
void bind_steps(nb::module_& module, nb::class_<Books>& books);
void bind_eviction(nb::class_<Books>& books);
void bind_transfers(nb::class_<Books>& books);

// Makes a call of one part a call of the books.
template <class Part, class Result, class... Args>
auto on(Part Books::* part, Result (Part::*call)(Args...)) {
  return [=](Books& books, Args... args) { return (books.*part.*call)(args...); };
}
template <class Part, class Result, class... Args>
auto on(Part Books::* part, Result (Part::*call)(Args...) const) {
  return [=](Books& books, Args... args) { return (books.*part.*call)(args...); };
}

// A field that Python reads in every request, or a flag that it sets. A property costs more.
template <class Class, auto get, auto set = nullptr>
constexpr PyGetSetDef quick_field(const char* name) {
  getter read = [](PyObject* self, void*) {
    return nb::cast(std::invoke(get, *nb::inst_ptr<Class>(self))).release().ptr();
  };
  setter write = nullptr;
  if constexpr (!std::is_null_pointer_v<decltype(set)>) {
    write = [](PyObject* self, PyObject* value, void*) {
      return std::invoke(set, *nb::inst_ptr<Class>(self), value == Py_True), 0;
    };
  }
  return {name, read, write, nullptr, nullptr};
}

template <class T, class List>
auto to_array(List items, size_t columns = 0) {
  auto* kept = new List(std::move(items));
  if (kept->empty()) kept->reserve(1);
  nb::capsule owner(kept, [](void* held) noexcept { delete static_cast<List*>(held); });
  size_t shape[] = {kept->size(), columns};
  return nb::ndarray<nb::numpy, T>(reinterpret_cast<T*>(kept->data()), columns ? 2 : 1, shape,
                                   owner)
      .cast();
}

inline std::string text(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

}  // namespace kvflow
