// The keys under which pages leave the process. docs/formats.md defines them.
#pragma once

#include "pages/directory.h"

namespace kvflow {

struct KeyedPage {
  Key key;
  PageId page;
};

struct KeyChain {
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
  void extend(Sequence& sequence, int blocks) const;
};

}  // namespace kvflow
