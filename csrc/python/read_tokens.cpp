#include "python/read_tokens.h"

#include <cstring>
#include <memory>
#include <string>

namespace nb = nanobind;

namespace kvflow {
namespace {

constexpr int64_t kLargest = INT32_MAX;
constexpr Py_ssize_t kMostItems = 1 << 30;

[[noreturn]] void refuse_item(const char* what, size_t index) {
  throw InvalidArgument(std::string(what) + ": item " + std::to_string(index) +
                        " is not an integer from 0 to 2147483647");
}

[[noreturn]] void refuse_kind(const char* what, nb::handle source) {
  throw InvalidArgument(
      std::string(what) +
      " must be a list or a one-dimensional array of at most 2**30 integers, which this " +
      Py_TYPE(source.ptr())->tp_name + " is not");
}

// Reads an ordinary small int without a call into the interpreter.
inline bool read_small(PyObject* item, Token& out) {
  auto* number = reinterpret_cast<PyLongObject*>(item);
  if (!PyLong_CheckExact(item)) return false;
#if PY_VERSION_HEX >= 0x030C0000
  return PyUnstable_Long_IsCompact(number) && (out = PyUnstable_Long_CompactValue(number)) >= 0;
#else
  if (Py_SIZE(item) == 1) [[likely]]
    return out = number->ob_digit[0], true;
  return out = 0, Py_SIZE(item) == 0;
#endif
}

// `beyond` items follow these in the list.
bool read_all_small(PyObject* const* items, Py_ssize_t size, Token* out, Py_ssize_t beyond = 0) {
  constexpr int kAhead = 64, kAtOnce = 8;
  const Py_ssize_t end = std::min(size, size + beyond - kAhead);
  Py_ssize_t index = 0;
  for (; index + kAtOnce <= end; index += kAtOnce) {
#pragma GCC unroll 8
    for (int at = 0; at < kAtOnce; ++at) {
      if (at % 2 == 0) __builtin_prefetch(items[index + at + kAhead]);  // Two ints share a line.
      if (!read_small(items[index + at], out[index + at])) return false;
    }
  }
  while (index < size && read_small(items[index], out[index])) ++index;
  return index == size;
}

void read_items(nb::handle source, const char* what, TokenList& out) {
  const Py_ssize_t size = PySequence_Fast_GET_SIZE(source.ptr());
  if (size > kMostItems) refuse_kind(what, source);
  out.resize(size);
  if (read_all_small(PySequence_Fast_ITEMS(source.ptr()), size, out.data())) return;
  for (Py_ssize_t index = 0; index < size; ++index) {
    nb::object item = nb::borrow(PySequence_Fast_ITEMS(source.ptr())[index]);
    if (read_small(item.ptr(), out[index])) continue;
    int64_t value =
        PyBool_Check(item.ptr()) ? -1 : PyNumber_AsSsize_t(item.ptr(), PyExc_OverflowError);
    PyErr_Clear();
    // __index__ may have changed the list.
    if (value < 0 || value > kLargest || PySequence_Fast_GET_SIZE(source.ptr()) != size)
      refuse_item(what, index);
    out[index] = static_cast<Token>(value);
  }
}

template <class T>
void read_values(const Py_buffer& view, const char* what, TokenList& out) {
  const char* data = static_cast<const char*>(view.buf);
  out.resize(view.shape[0]);
  auto at = [&](size_t index, Py_ssize_t stride) {
    T value;
    std::memcpy(&value, data + static_cast<Py_ssize_t>(index) * stride, sizeof value);
    return static_cast<uint64_t>(value);
  };
  auto convert = [&](Py_ssize_t stride) {
    uint64_t all = 0;
    for (size_t index = 0; index < out.size(); ++index) {
      all |= at(index, stride);
      out[index] = static_cast<Token>(at(index, stride));
    }
    return all;
  };
  Py_ssize_t stride = view.strides ? view.strides[0] : sizeof(T);
  if ((stride == sizeof(T) ? convert(sizeof(T)) : convert(stride)) <= kLargest) return;
  for (size_t index = 0;; ++index) {
    if (at(index, stride) > kLargest) refuse_item(what, index);
  }
}

bool read_buffer(nb::handle source, const char* what, TokenList& out) {
  Py_buffer view;
  if (PyObject_GetBuffer(source.ptr(), &view, PyBUF_RECORDS_RO)) {
    PyErr_Clear();
    return false;
  }
  std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  if (view.ndim != 1 || view.shape[0] > kMostItems) refuse_kind(what, source);
  const char* format = view.format ? view.format : "B";
  if (*format == '>' || *format == '!') return false;
  format += *format == '<' || *format == '=' || *format == '@';
  if (view.shape[0] == 0) return out.clear(), true;
  if (!*format || format[1] || !std::strchr("bhilqnBHILQN", *format)) refuse_kind(what, source);
  bool is_signed = *format >= 'a';
  auto read = view.itemsize == 1   ? (is_signed ? read_values<int8_t> : read_values<uint8_t>)
              : view.itemsize == 2 ? (is_signed ? read_values<int16_t> : read_values<uint16_t>)
              : view.itemsize == 4 ? (is_signed ? read_values<int32_t> : read_values<uint32_t>)
                                   : read_values<int64_t>;
  read(view, what, out);
  return true;
}

}  // namespace

bool is_list_of_first(nb::handle source, Tokens expected) {
  if (!PyList_CheckExact(source.ptr())) return false;
  const Py_ssize_t size = PyList_GET_SIZE(source.ptr());
  if (!size || size > std::ssize(expected)) return false;
  Token read[256];
  for (Py_ssize_t done = 0; done < size; done += std::ssize(read)) {
    const Py_ssize_t count = std::min(size - done, std::ssize(read));
    if (!read_all_small(PySequence_Fast_ITEMS(source.ptr()) + done, count, read,
                        size - done - count) ||
        std::memcmp(read, &expected[done], count * sizeof(Token)))
      return false;
  }
  return true;
}

void read_integers(nb::handle source, const char* what, TokenList& out) {
  if (PyList_Check(source.ptr()) || PyTuple_Check(source.ptr()))
    return read_items(source, what, out);
  if (read_buffer(source, what, out)) return;
  // Tensors, ranges and big-endian arrays.
  nb::object items;
  try {
    if (!PyUnicode_Check(source.ptr()) && PySequence_Check(source.ptr()) &&
        nb::len(source) <= kMostItems) {
      items = nb::hasattr(source, "tolist") ? source.attr("tolist")() : nb::list(source);
    }
  } catch (nb::python_error&) {
  }
  if (!items.is_valid() || !PyList_Check(items.ptr())) refuse_kind(what, source);
  read_items(items, what, out);
}

}  // namespace kvflow
