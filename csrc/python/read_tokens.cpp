#include "python/read_tokens.h"

#include <cstddef>
#include <cstring>
#include <memory>
#include <string>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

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

#if defined(__SSE2__) && PYLONG_BITS_IN_DIGIT == 30
#if PY_VERSION_HEX >= 0x030C0000
constexpr size_t kSizeAt = offsetof(PyLongObject, long_value.lv_tag);
constexpr int64_t kOneDigit = 1 << _PyLong_NON_SIZE_BITS, kImmortalFlag = 4;
#else
constexpr size_t kSizeAt = offsetof(PyVarObject, ob_size);
constexpr int64_t kOneDigit = 1, kImmortalFlag = 0;
#endif

// The same for eight that are not 0. One load takes an int's size, its digit and its padding.
[[gnu::no_sanitize_address]] inline bool read_eight(PyObject* const* items, Token* out) {
  __m128i sizes = _mm_setzero_si128(), digits[4];
  for (int pair = 0; pair < 4; ++pair) {
    PyObject *first = items[2 * pair], *second = items[2 * pair + 1];
    if (!PyLong_CheckExact(first) || !PyLong_CheckExact(second)) [[unlikely]]
      return false;
    const __m128i a = _mm_loadu_si128(reinterpret_cast<__m128i*>(uintptr_t(first) + kSizeAt));
    const __m128i b = _mm_loadu_si128(reinterpret_cast<__m128i*>(uintptr_t(second) + kSizeAt));
    sizes |= _mm_unpacklo_epi64(a, b) ^ kOneDigit;
    digits[pair] = _mm_unpackhi_epi32(a, b);
  }
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm_unpacklo_epi64(digits[0], digits[1]));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out + 4), _mm_unpacklo_epi64(digits[2], digits[3]));
  return _mm_movemask_epi8(_mm_cmpeq_epi32(sizes & ~kImmortalFlag, _mm_setzero_si128())) == 0xffff;
}
#else
inline bool read_eight(PyObject* const*, Token*) { return false; }
#endif

bool read_all_small(PyObject* const* items, Py_ssize_t size, Token* out) {
  for (Py_ssize_t index = 0; index < size;) {
    while (index + 8 <= size && read_eight(items + index, out + index)) index += 8;
    for (const Py_ssize_t end = std::min(index + 8, size); index < end; ++index) {
      if (!read_small(items[index], out[index])) return false;
    }
  }
  return true;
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
  Token read[1024];
  for (Py_ssize_t done = 0; done < size; done += std::ssize(read)) {
    const Py_ssize_t count = std::min(size - done, std::ssize(read));
    if (!read_all_small(PySequence_Fast_ITEMS(source.ptr()) + done, count, read) ||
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
