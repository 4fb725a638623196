// The separately mapped or registered pieces that pools are made of.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "copy/span.h"

namespace kvflow::copy {

class Pieces {
 public:
  struct Cut {
    std::vector<Span> spans;
    bool sources_known = true;
    bool destinations_known = true;
  };

  void add(uint64_t address, uint64_t bytes) {
    std::lock_guard lock(mutex_);
    start_by_end_[address + bytes] = address;
  }

  void remove(uint64_t address, uint64_t bytes) {
    std::lock_guard lock(mutex_);
    start_by_end_.erase(address + bytes);
  }

  // Splits spans where they pass from one piece to the next, which the driver refuses.
  Cut cut(std::span<const Span> spans) const {
    Cut cut;
    cut.spans.reserve(spans.size());
    std::lock_guard lock(mutex_);
    for (Span rest : spans) {
      while (rest.bytes > 0) {
        const uint64_t bytes = std::min({rest.bytes, room(rest.source, cut.sources_known),
                                         room(rest.destination, cut.destinations_known)});
        cut.spans.push_back({rest.source, rest.destination, bytes});
        rest = {rest.source + bytes, rest.destination + bytes, rest.bytes - bytes};
      }
    }
    return cut;
  }

 private:
  uint64_t room(uint64_t address, bool& known) const {
    const auto piece = start_by_end_.upper_bound(address);
    if (piece != start_by_end_.end() && piece->second <= address) return piece->first - address;
    known = false;  // Another engine's memory.
    return UINT64_MAX;
  }

  mutable std::mutex mutex_;
  std::map<uint64_t, uint64_t> start_by_end_;
};

}  // namespace kvflow::copy
