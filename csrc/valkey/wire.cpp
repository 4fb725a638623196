#include "valkey/wire.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <charconv>
#include <climits>
#include <system_error>

namespace kvflow::valkey {
namespace {

constexpr size_t kCopiedBelow = 2048;  // A part of its own costs more than such a copy.
// Past a large value, only the next one's header is read ahead: the rest would be copied twice.
constexpr size_t kLargeValue = 8 << 10, kNextHeader = 128;
constexpr size_t kBytesPerWake = 512 << 10;
constexpr double kLongestBatching = 0.002;
constexpr int64_t kLongestString = 1 << 20;

ssize_t attempt(Permit* permit, auto call) {
  const ssize_t moved = under(permit, [&] {
    const ssize_t result = call();
    return result < 0 ? -errno : result;
  });
  if (moved == 0) throw Broken("the server closed the connection");
  if (moved < 0 && moved != -EAGAIN && moved != -EINTR) {
    throw Broken(std::generic_category().message(static_cast<int>(-moved)));
  }
  return moved;
}

msghdr message_of(std::span<iovec> parts) {
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = std::min<size_t>(parts.size(), IOV_MAX);
  return message;
}

}  // namespace

bool SocketStream::wait(short event, double seconds) {
  pollfd wanted{socket_, event, 0};
  return ::poll(&wanted, 1, static_cast<int>(seconds * 1000) + 1) != 0;
}

size_t SocketStream::send(std::span<iovec> parts, Permit* permit) {
  const msghdr message = message_of(parts);
  const auto call = [&] { return ::sendmsg(socket_, &message, MSG_DONTWAIT | MSG_NOSIGNAL); };
  ssize_t sent;
  while ((sent = attempt(permit, call)) < 0) {
    if (!wait(POLLOUT, timeout_)) throw Silent("the server takes nothing");
  }
  return sent;
}

size_t SocketStream::receive(std::span<iovec> parts, size_t expected, Permit* permit) {
  msghdr message = message_of(parts);
  const auto call = [&] { return ::recvmsg(socket_, &message, MSG_DONTWAIT); };
  ssize_t received;
  while ((received = attempt(permit, call)) < 0) wait_for_bytes(expected);
  return received;
}

// Waking for each packet of a large value would cost as much as copying it.
void SocketStream::wait_for_bytes(size_t expected) {
  if (expected > kBytesPerWake / 4) {
    const auto wake_at = [&](int bytes) {
      ::setsockopt(socket_, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof bytes);
    };
    wake_at(static_cast<int>(std::min(expected, kBytesPerWake)));
    const bool arrived = wait(POLLIN, kLongestBatching);
    wake_at(1);
    if (arrived) return;
  }
  if (!wait(POLLIN, timeout_)) throw Silent("the server does not answer");
}

void Wire::header(char type, int64_t number) {
  char digits[24];
  text_ += type;
  text_.append(digits, std::to_chars(digits, std::end(digits), number).ptr) += "\r\n";
}

void Wire::command(int arguments) { header('*', arguments); }

void Wire::argument(std::string_view text) {
  header('$', std::ssize(text));
  text_.append(text) += "\r\n";
}

void Wire::argument(int64_t number) { argument(std::to_string(number)); }

void Wire::argument(std::string_view start, const uint8_t* rest, size_t size) {
  header('$', static_cast<int64_t>(start.size() + size));
  text_ += start;
  if (size < kCopiedBelow) {
    under(permit, [&] { text_.append(reinterpret_cast<const char*>(rest), size); });
  } else {
    borrowed_.push_back({text_.size(), {const_cast<uint8_t*>(rest), size}});
    borrowed_bytes_ += size;
  }
  text_ += "\r\n";
}

void Wire::flush() {
  if (text_.empty()) return;
  std::vector<iovec> all;
  size_t done = 0;
  for (const auto& [position, bytes] : borrowed_) {
    all.insert(all.end(), {{text_.data() + done, position - done}, bytes});
    done = position;
  }
  all.push_back({text_.data() + done, text_.size() - done});
  for (std::span<iovec> parts = all; !parts.empty();) {
    size_t sent = stream_->send(parts, permit);
    for (; !parts.empty() && sent >= parts[0].iov_len; parts = parts.subspan(1)) {
      sent -= parts[0].iov_len;
    }
    if (sent) parts[0] = {static_cast<char*>(parts[0].iov_base) + sent, parts[0].iov_len - sent};
  }
  text_.clear();
  borrowed_.clear();
  borrowed_bytes_ = 0;
}

void Wire::refill() {
  std::memmove(input_.data(), input_.data() + begin_, end_ - begin_);
  end_ -= std::exchange(begin_, 0);
  if (end_ == input_.size()) throw Broken("the server's reply is not Valkey's");
  iovec room{input_.data() + end_, input_.size() - end_};
  end_ += stream_->receive({&room, 1}, 1, nullptr);
}

Reply Wire::reply() {
  const auto buffered = [&] { return std::string_view(input_.data() + begin_, end_ - begin_); };
  size_t length;
  while ((length = buffered().find("\r\n")) == std::string_view::npos) refill();
  const std::string_view line = buffered().substr(0, length);
  begin_ += length + 2;
  if (line.starts_with('+')) return {'+', 0};
  if (line.starts_with("-WRONGTYPE")) return {'-', 0, true};
  if (line.starts_with('-')) {
    refusal = line.substr(1);
    return {'-', 0};
  }
  int64_t number = 0;
  const char* end = line.data() + length;
  if (length < 2 || std::string_view(":$*").find(line[0]) == std::string_view::npos ||
      std::from_chars(line.data() + 1, end, number).ptr != end) {
    throw Broken("the server's reply is not Valkey's");
  }
  return {line[0], number};
}

void Wire::receive(uint8_t* memory, size_t size) {
  const size_t ahead = size < kLargeValue ? input_.size() : kNextHeader;
  size_t done = std::min(size, end_ - begin_);
  under(permit, [&] { std::memcpy(memory, input_.data() + begin_, done); });
  begin_ += done;
  while (done < size) {
    iovec parts[] = {{memory + done, size - done}, {input_.data(), ahead}};
    done += stream_->receive(parts, size - done, permit);
    begin_ = 0;
    end_ = done - std::min(done, size);
  }
}

void Wire::end_string(size_t unwanted) {
  while (unwanted > end_ - begin_) {
    unwanted -= end_ - std::exchange(begin_, end_);
    refill();
  }
  begin_ += unwanted;
  while (end_ - begin_ < 2) refill();
  if (std::memcmp(input_.data() + begin_, "\r\n", 2)) throw Broken("a value has no end");
  begin_ += 2;
}

std::string Wire::string(const Reply& reply) {
  if (reply.type != '$' || reply.number < 0 || reply.number > kLongestString) {
    skip(reply);
    return {};
  }
  std::string text(reply.number, '\0');
  receive(reinterpret_cast<uint8_t*>(text.data()), text.size());
  end_string();
  return text;
}

void Wire::skip(const Reply& reply) {
  if (reply.type == '*') throw Broken("the server's reply does not fit the command");
  if (reply.type == '$' && reply.number >= 0) end_string(reply.number);
}

}  // namespace kvflow::valkey
