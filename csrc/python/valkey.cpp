#include <nanobind/stl/string.h>

#include "python/store_arrays.h"
#include "python/without_gil.h"
#include "valkey/keyspace.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvflow::valkey {
namespace {

using disk::Keys;
using disk::Numbers;
using disk::rows_of;

// TLS is Python's, whose calls block. So the bytes pass through a buffer, outside the permit.
class TlsStream : public Stream {
 public:
  explicit TlsStream(nb::object socket) : socket_(std::move(socket)) {}

  size_t send(std::span<iovec> parts, Permit* permit) override {
    size_t size = 0;
    under(permit, [&] {
      size = for_stretches(parts, buffer_.size(), [](char* ours, void* theirs, size_t length) {
        std::memcpy(ours, theirs, length);
      });
    });
    call("sendall", size);
    return size;
  }

  size_t receive(std::span<iovec> parts, size_t, Permit* permit) override {
    const size_t room = for_stretches(parts, buffer_.size(), [](char*, void*, size_t) {});
    const size_t size = call("recv_into", room);
    if (size == 0) throw Broken("the server closed the connection");
    under(permit, [&] {
      for_stretches(parts, size, [](char* ours, void* theirs, size_t length) {
        std::memcpy(theirs, ours, length);
      });
    });
    return size;
  }

 private:
  size_t for_stretches(std::span<iovec> parts, size_t most, auto visit) {
    size_t done = 0;
    for (size_t i = 0; i < parts.size() && done < most; ++i) {
      const size_t length = std::min(parts[i].iov_len, most - done);
      visit(buffer_.data() + done, parts[i].iov_base, length);
      done += length;
    }
    return done;
  }

  // No destructor runs in here: as in GilReleased, an exiting Python may end the thread.
  size_t call(const char* method, size_t size) {
    size_t count = 0;
    bool failed = false, late = false;
    try {
      const PyGILState_STATE state = PyGILState_Ensure();
      PyObject* view = PyMemoryView_FromMemory(buffer_.data(), size, PyBUF_WRITE);
      PyObject* result = PyObject_CallMethod(socket_.ptr(), method, "N", view);
      failed = !result;
      late = failed && PyErr_ExceptionMatches(PyExc_TimeoutError);
      if (result && PyLong_Check(result)) count = PyLong_AsSize_t(result);
      Py_XDECREF(result);
      PyErr_Clear();
      PyGILState_Release(state);
    } catch (...) {
      while (true) pause();
    }
    if (late) throw Silent("the server does not answer");
    if (failed) throw Broken("the TLS connection failed");
    return count;
  }

  nb::object socket_;
  std::vector<char> buffer_ = std::vector<char>(256 << 10);
};

nb::bytes without_gil(auto call) {
  Outcomes outcomes;
  {
    GilReleased released;
    outcomes = call();
  }
  return nb::bytes(outcomes.data(), outcomes.size());
}

void bind_wire(nb::module_ module) {
  nb::class_<Wire>(module, "Wire")
      .def_static("plain",
                  [](int socket, double timeout) {
                    return new Wire(std::make_unique<SocketStream>(socket, timeout));
                  })
      .def_static("tls",
                  [](nb::object socket) { return new Wire(std::make_unique<TlsStream>(socket)); })
      .def("take_refusal", [](Wire& self) {
        const std::string refusal = std::exchange(self.refusal, {});
        return nb::bytes(refusal.data(), refusal.size());
      });
}

void bind_keyspace(nb::module_ module) {
  nb::class_<Keyspace>(module, "Keyspace")
      .def(nb::init<std::string>())
      .def("contains",
           [](const Keyspace& self, Wire& wire, const Keys& keys) {
             return without_gil([&] { return self.contains(wire, rows_of(keys)); });
           })
      .def("refresh",
           [](const Keyspace& self, Wire& wire, const Keys& keys, const Numbers& sizes,
              int64_t expiry) {
             return without_gil(
                 [&] { return self.refresh(wire, rows_of(keys, sizes), sizes.data(), expiry); });
           })
      .def(
          "read",
          [](const Keyspace& self, Wire& wire, const Keys& keys, const Numbers& addresses,
             const Numbers& sizes, Permit* permit) {
            const Batch batch{rows_of(keys, addresses, sizes), addresses.data(), sizes.data(),
                              permit};
            return without_gil([&] { return self.read(wire, batch); });
          },
          "wire"_a, "keys"_a, "addresses"_a, "sizes"_a, "permit"_a.none())
      .def(
          "write",
          [](const Keyspace& self, Wire& wire, const Keys& keys, const Numbers& addresses,
             const Numbers& sizes, Permit* permit, int64_t expiry) {
            const Batch batch{rows_of(keys, addresses, sizes), addresses.data(), sizes.data(),
                              permit};
            return without_gil([&] { return self.write(wire, batch, expiry); });
          },
          "wire"_a, "keys"_a, "addresses"_a, "sizes"_a, "permit"_a.none(), "expiry"_a)
      .def("discard",
           [](const Keyspace& self, Wire& wire, const Keys& keys) {
             return without_gil([&] { return self.discard(wire, rows_of(keys)); });
           })
      .def("clear", &Keyspace::clear, WithoutGil());
}

}  // namespace
}  // namespace kvflow::valkey

namespace kvflow {

void bind_valkey(nb::module_ module) {
  nb::exception<valkey::Broken>(module, "Broken", PyExc_ConnectionError);
  nb::exception<valkey::Silent>(module, "Silent", PyExc_TimeoutError);
  valkey::bind_wire(module);
  valkey::bind_keyspace(module);
}

}  // namespace kvflow
