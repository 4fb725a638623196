// The keys under which pages leave the process. docs/formats.md defines them.
#pragma once

#include "pages/directory.h"

namespace kvflow {

struct KeyedPage {
  Key key;
  PageId page;
};

// A copy of all that a sequence's keys are made from, so that another thread can hash it.
struct Hashing {
  void run();

  int groups;
  std::vector<Key> keys, page_keys;  // As in a sequence. `run` completes them.
  std::vector<Token> spelled;        // The blocks that `keys` lacks.
  std::vector<size_t> ends;          // Of each of those, in `spelled`.
};

struct KeyChain {
  Hashing begin_hashing(Sequence& sequence, int blocks) const;
  // It changes nothing if the sequence has been released or rescoped meanwhile.
  void end_hashing(Sequence& sequence, Hashing& hashing) const;
  // The keys of the first `blocks` blocks, by block and then group.
  std::vector<Key> block_keys(Sequence& sequence, int blocks) const;
  // Those of its encoder's KV, by block and then encoder group.
  std::vector<Key> encoder_keys(const Sequence& sequence) const;
  std::vector<KeyedPage> pages_to_load(Sequence& sequence) const;
  // The pages of the first `tokens` tokens, under keys made from `secret`.
  std::vector<KeyedPage> own_pages(Sequence& sequence, const std::string& secret, int tokens) const;
  Key page_key(PageId id) const;
  // A digest of the scope and the committed tokens.
  Key fingerprint(Sequence& sequence) const;

  const Layout& layout;
  const PageDirectory& pages;

 private:
  Tokens block_after(const Sequence& sequence, size_t keys) const;
  void take_from_tree(Sequence& sequence, int blocks) const;
  void extend(Sequence& sequence, int blocks) const;
};

}  // namespace kvflow
