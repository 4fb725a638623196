// The RESP2 protocol on one connection, with values sent from and received into their own memory.
#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "disk/permit.h"

namespace kvflow::valkey {

using disk::Permit;

// After either, the connection is of no further use.
struct Broken : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct Silent : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Each call moves at least a byte, and touches the parts only under the permit, if there is one.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual size_t send(std::span<iovec> parts, Permit* permit) = 0;
  // At least `expected` bytes are sure to come.
  virtual size_t receive(std::span<iovec> parts, size_t expected, Permit* permit) = 0;
};

class SocketStream : public Stream {
 public:
  SocketStream(int socket, double timeout) : socket_(socket), timeout_(timeout) {}
  size_t send(std::span<iovec> parts, Permit* permit) override;
  size_t receive(std::span<iovec> parts, size_t expected, Permit* permit) override;

 private:
  bool wait(short event, double seconds);
  void wait_for_bytes(size_t expected);

  const int socket_;
  const double timeout_;
};

struct Reply {
  char type;       // '+', '-', ':', '$' or '*'
  int64_t number;  // An integer, or a length: -1 for nil. What it is the length of comes next.
  bool wrong_type = false;

  bool refused() const { return type == '-'; }
};

class Wire {
 public:
  explicit Wire(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}

  // A command is its count of arguments, and then those. Nothing leaves before `flush`.
  void command(int arguments);
  void argument(std::string_view text);
  void argument(int64_t number);
  void argument(std::string_view start, const uint8_t* rest, size_t size);
  size_t unsent_bytes() const { return text_.size() + borrowed_bytes_; }
  void flush();

  Reply reply();
  // A string's bytes, in any number of calls, and then its end.
  void receive(uint8_t* memory, size_t size);
  void end_string(size_t unwanted = 0);
  std::string string(const Reply& reply);
  void skip(const Reply& reply);

  Permit* permit = nullptr;  // For the memory of `argument` and `receive`.
  std::string refusal;       // The server's latest.

 private:
  struct Borrowed {
    size_t position;  // In the text.
    iovec bytes;
  };

  void header(char type, int64_t number);
  void refill();

  std::unique_ptr<Stream> stream_;
  std::string text_;
  std::vector<Borrowed> borrowed_;
  size_t borrowed_bytes_ = 0;
  std::vector<char> input_ = std::vector<char>(64 << 10);
  size_t begin_ = 0, end_ = 0;
};

template <typename Access>
auto under(Permit* permit, Access access) {
  return permit ? permit->use(access) : access();
}

}  // namespace kvflow::valkey
