// Free runs of numbered units, of which only those below a movable limit are handed out.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

namespace kvflow::disk {

struct Run {
  uint64_t start;
  uint64_t length;

  uint64_t end() const { return start + length; }
};

class Space {
 public:
  Space() { add({0, uint64_t{1} << 62}); }

  void set_limit(uint64_t limit);

  // The best fit, or else the longest run there is. Needs `available() > 0`.
  Run take(uint64_t length);
  // Needs the run to be free.
  void claim(Run run);
  void give_back(Run run);

  uint64_t used() const { return used_; }
  uint64_t available() const { return available_; }
  uint64_t runs() const { return by_length_.size(); }
  uint64_t longest() const { return by_length_.empty() ? 0 : by_length_.rbegin()->first; }

 private:
  using Runs = std::map<uint64_t, uint64_t>;

  uint64_t below_limit(Run run) const;
  void offer(Run run);
  void add(Run run);
  Run remove(Runs::iterator position);

  Runs by_start_;
  std::set<std::pair<uint64_t, uint64_t>> by_length_;  // of the parts below the limit
  uint64_t limit_ = 0;
  uint64_t available_ = 0;
  uint64_t used_ = 0;
};

}  // namespace kvflow::disk
