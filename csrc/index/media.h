// Keeps prompts with equal placeholder tokens and different media apart.
#pragma once

#include <cstring>
#include <map>
#include <string>

#include "index/sha256.h"
#include "index/table.h"

namespace kvflow {

// A media item's first token is replaced by a negative mark. Everything after it then lies on a
// branch of its own, and the rest of the books compares plain tokens.
class MediaMarks {
 public:
  // Returns a mark with one reference.
  Token intern(Token original, const std::string& label) {
    const Key digest = sha256(label.data(), label.size());
    auto [found, added] = ids_.try_emplace(chain(digest, &original, sizeof original));
    if (added) {
      found->second = source_.take();
      marks_.cover(found->second);
      marks_[found->second] = {found->first, original, 0};
      labels_[found->second] = label;
      longest_ = std::max(longest_, length_of(label));
    }
    ++marks_[found->second].references;
    return -static_cast<Token>(found->second);
  }

  void retain(Tokens tokens) {
    if (ids_.empty()) return;
    for (Token token : tokens) {
      if (token < 0) ++marks_[-token].references;
    }
  }

  void release(Tokens tokens) {
    if (ids_.empty()) return;
    for (Token token : tokens) {
      if (token >= 0 || --marks_[-token].references) continue;
      ids_.erase(marks_[-token].digest);
      labels_.erase(-token);
      if (ids_.empty()) longest_ = 0;
      source_.give_back(-token);
    }
  }

  Token original(Token token) const { return token < 0 ? marks_[-token].original : token; }

  void restore(std::span<Token> tokens) const {
    if (ids_.empty()) return;
    for (Token& token : tokens) token = original(token);
  }

  // One link of the key chain. Marks differ between processes, so their digests stand in for them.
  Key extend(const Key& parent, Tokens tokens) const {
    if (ids_.empty() || std::ranges::none_of(tokens, [](Token token) { return token < 0; })) {
      return chain(parent, tokens.data(), tokens.size_bytes());
    }
    std::vector<Token> spelled;
    spell(tokens, spelled);
    return chain(parent, spelled.data(), spelled.size() * sizeof(Token));
  }

  // Appends what the chain hashes for these tokens.
  void spell(Tokens tokens, std::vector<Token>& spelled) const {
    if (ids_.empty()) return void(spelled.insert(spelled.end(), tokens.begin(), tokens.end()));
    for (Token token : tokens) {
      spelled.push_back(std::max(token, -1));
      if (token >= 0) continue;
      spelled.resize(spelled.size() + sizeof(Key) / sizeof(Token));
      std::memcpy(spelled.data() + spelled.size() - sizeof(Key) / sizeof(Token),
                  &marks_[-token].digest, sizeof(Key));
    }
  }

  const std::string& label(Token mark) const { return labels_.at(-mark); }
  static int64_t length_of(const std::string& label) {
    uint32_t length = 0;
    std::memcpy(&length, label.data(), std::min(sizeof length, label.size()));
    return length;
  }
  // No item has more tokens.
  int64_t longest() const { return longest_; }

  size_t size() const { return ids_.size(); }

 private:
  struct Mark {
    Key digest;
    Token original;
    uint32_t references;
  };
  std::map<Key, uint32_t> ids_;
  std::map<uint32_t, std::string> labels_;
  int64_t longest_ = 0;
  IdSource<uint32_t> source_;
  Table<uint32_t, Mark> marks_;
};

}  // namespace kvflow
