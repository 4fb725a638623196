#include "valkey/keyspace.h"

namespace kvflow::valkey {
namespace {

// Bounded values keep the server responsive. Each is just under a power of two, because the
// server's allocator would round a slightly larger one up by a quarter.
constexpr uint64_t kHeadBytes = (1 << 16) - 64, kPartBytes = (1 << 22) - 64;
constexpr uint64_t kLargestPage = uint64_t{1} << 34;
constexpr size_t kBytesPerSend = 512 << 10;  // Still in the cache, after their checksum.

struct [[gnu::packed]] Header {
  uint32_t checksum = 0;
  uint64_t size = 0;
};

struct Part {
  uint64_t offset, bytes;
  int64_t value_bytes() const { return bytes + (offset ? 0 : sizeof(Header)); }
};

uint64_t count_parts(uint64_t size) {
  return size <= kHeadBytes ? 1 : 2 + (size - kHeadBytes - 1) / kPartBytes;
}

Part part_of(uint64_t size, uint64_t number) {
  if (number == 0) return {0, std::min(size, kHeadBytes)};
  const uint64_t offset = kHeadBytes + (number - 1) * kPartBytes;
  return {offset, std::min(size - offset, kPartBytes)};
}

void send(Wire& wire, const auto&... arguments) {
  wire.command(sizeof...(arguments));
  (wire.argument(arguments), ...);
}

// A reply whose string, if it has one, is of no interest.
Reply short_reply(Wire& wire) {
  const Reply reply = wire.reply();
  wire.skip(reply);
  return reply;
}

Outcome outcome_of_count(const Reply& reply) {
  return reply.type != ':' ? Outcome::kFailed : reply.number ? Outcome::kDone : Outcome::kAbsent;
}

class Permitted {
 public:
  Permitted(Wire& wire, Permit* permit) : wire_(wire) { wire.permit = permit; }
  ~Permitted() { wire_.permit = nullptr; }

 private:
  Wire& wire_;
};

}  // namespace

std::string Keyspace::name(const Key& key, uint64_t part) const {
  char digits[64];
  for (size_t i = 0; i < 64; ++i)
    digits[i] = "0123456789abcdef"[key[i / 2] >> (i % 2 ? 0 : 4) & 15];
  std::string text;
  text.reserve(prefix_.size() + 80);
  text.append(prefix_).append("{").append(digits, 3).append("}").append(digits + 3, 61);
  if (part) text.append(":").append(std::to_string(part));
  return text;
}

Outcomes Keyspace::contains(Wire& wire, std::span<const Key> keys) const {
  for (const Key& key : keys) send(wire, "EXISTS", name(key, 0));
  wire.flush();
  Outcomes outcomes(keys.size());
  for (Outcome& outcome : outcomes) outcome = outcome_of_count(short_reply(wire));
  return outcomes;
}

// EXISTS does not count as a use. Reading a string's last byte does, and shows that it is whole.
Outcomes Keyspace::refresh(Wire& wire, std::span<const Key> keys, const uint64_t* sizes,
                           int64_t expiry) const {
  for (size_t row = 0; row < keys.size(); ++row) {
    for (uint64_t number = 0; number < count_parts(sizes[row]); ++number) {
      const std::string text = name(keys[row], number);
      const int64_t last = part_of(sizes[row], number).value_bytes() - 1;
      send(wire, "GETRANGE", text, last, last + 1);
      if (expiry) send(wire, "EXPIRE", text, expiry);
    }
  }
  wire.flush();
  Outcomes outcomes(keys.size(), Outcome::kDone);
  for (size_t row = 0; row < keys.size(); ++row) {
    for (uint64_t number = 0; number < count_parts(sizes[row]); ++number) {
      const Reply reply = short_reply(wire);
      if (reply.type != '$' || reply.number != 1) {
        outcomes[row] = reply.refused() && !reply.wrong_type ? Outcome::kFailed : Outcome::kAbsent;
      }
      if (expiry) short_reply(wire);
    }
  }
  return outcomes;
}

Outcomes Keyspace::read(Wire& wire, const Batch& batch) const {
  const Permitted permitted(wire, batch.permit);
  for (size_t row = 0; row < batch.keys.size(); ++row) {
    for (uint64_t number = 0; number < count_parts(batch.sizes[row]); ++number) {
      send(wire, "GET", name(batch.keys[row], number));
    }
  }
  wire.flush();
  Outcomes outcomes(batch.keys.size(), Outcome::kFailed);
  std::vector<size_t> damaged;
  for (size_t row = 0; row < batch.keys.size(); ++row) {
    const uint64_t size = batch.sizes[row], parts = count_parts(size);
    Header header;
    uint64_t received = 0;
    bool absent = false, refused = false;
    for (uint64_t number = 0; number < parts; ++number) {
      const Part part = part_of(size, number);
      const Reply reply = wire.reply();
      refused |= reply.refused() && !reply.wrong_type;
      absent |= number == 0 && reply.type == '$' && reply.number < 0;
      if (reply.type != '$' || reply.number != part.value_bytes()) {
        wire.skip(reply);
        continue;
      }
      if (number == 0) wire.receive(reinterpret_cast<uint8_t*>(&header), sizeof header);
      wire.receive(batch.memory(row) + part.offset, part.bytes);
      wire.end_string();
      ++received;
    }
    if (received == parts && header.size == size && header.checksum == batch.checksum(row)) {
      outcomes[row] = Outcome::kDone;
      continue;
    }
    if (received && batch.permit) batch.permit->wipe(batch.memory(row), size);
    if (refused) continue;
    if (absent) outcomes[row] = Outcome::kAbsent;
    if (!absent) damaged.push_back(row);
  }
  unlink(wire, batch, damaged);
  return outcomes;
}

Outcomes Keyspace::write(Wire& wire, const Batch& batch, int64_t expiry) const {
  const Permitted permitted(wire, batch.permit);
  for (size_t row = 0; row < batch.keys.size(); ++row) {
    const uint64_t size = batch.sizes[row], parts = count_parts(size);
    const Header header{batch.checksum(row), size};
    // The head goes last: whoever finds it finds the whole page.
    for (uint64_t turn = 1; turn <= parts; ++turn) {
      const uint64_t number = turn % parts;
      const Part part = part_of(size, number);
      wire.command(expiry ? 5 : 3);
      wire.argument("SET");
      wire.argument(name(batch.keys[row], number));
      wire.argument({reinterpret_cast<const char*>(&header), number ? 0 : sizeof header},
                    batch.memory(row) + part.offset, part.bytes);
      if (!expiry) continue;
      wire.argument("EX");
      wire.argument(expiry);
    }
    if (wire.unsent_bytes() >= kBytesPerSend) wire.flush();
  }
  wire.flush();
  Outcomes outcomes(batch.keys.size());
  std::vector<size_t> partial;
  for (size_t row = 0; row < batch.keys.size(); ++row) {
    const uint64_t parts = count_parts(batch.sizes[row]);
    uint64_t accepted = 0;
    for (uint64_t number = 0; number < parts; ++number) accepted += short_reply(wire).type == '+';
    outcomes[row] = accepted == parts ? Outcome::kDone : Outcome::kFailed;
    if (accepted && accepted < parts) partial.push_back(row);
  }
  unlink(wire, batch, partial);
  return outcomes;
}

void Keyspace::unlink(Wire& wire, const Batch& batch, std::span<const size_t> rows) const {
  for (size_t row : rows) {
    const uint64_t parts = count_parts(batch.sizes[row]);
    wire.command(static_cast<int>(1 + parts));
    wire.argument("UNLINK");
    for (uint64_t number = 0; number < parts; ++number)
      wire.argument(name(batch.keys[row], number));
  }
  wire.flush();
  for (size_t left = rows.size(); left--;) short_reply(wire);
}

Outcomes Keyspace::discard(Wire& wire, std::span<const Key> keys) const {
  for (const Key& key : keys) {
    send(wire, "GETRANGE", name(key, 0), int64_t{0}, int64_t{sizeof(Header) - 1});
    send(wire, "UNLINK", name(key, 0));
  }
  wire.flush();
  Outcomes outcomes(keys.size());
  std::vector<uint64_t> sizes(keys.size());
  std::vector<size_t> in_parts;
  for (size_t row = 0; row < keys.size(); ++row) {
    Header header;
    const std::string start = wire.string(wire.reply());
    if (start.size() == sizeof header) std::memcpy(&header, start.data(), sizeof header);
    sizes[row] = std::min(uint64_t{header.size}, kLargestPage);
    if (sizes[row] > kHeadBytes) in_parts.push_back(row);
    outcomes[row] = outcome_of_count(short_reply(wire));
  }
  unlink(wire, {keys, nullptr, sizes.data()}, in_parts);
  return outcomes;
}

bool Keyspace::clear(Wire& wire) const {
  std::string cursor = "0";
  do {
    send(wire, "SCAN", cursor, "MATCH", prefix_ + "*", "COUNT", int64_t{1024});
    wire.flush();
    const Reply pair = wire.reply();
    if (pair.refused()) return false;
    if (pair.type != '*' || pair.number != 2) throw Broken("the server's reply is none to SCAN");
    cursor = wire.string(wire.reply());
    const int64_t names = wire.reply().number;
    for (int64_t i = 0; i < names; ++i) send(wire, "UNLINK", wire.string(wire.reply()));
    wire.flush();
    bool refused = false;
    for (int64_t i = 0; i < names; ++i) refused |= short_reply(wire).refused();
    if (refused) return false;
  } while (cursor != "0");
  return true;
}

}  // namespace kvflow::valkey
