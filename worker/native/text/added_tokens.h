#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "worker/native/text/tokenizer_spec.h"

namespace regatta {

// Finds a tokenizer's added tokens in text. The leftmost match wins, and of those the longest.
class AddedTokens {
 public:
  void Add(const AddedToken& token);

  // Reports the tokens and the non-empty stretches between them, in order.
  void Split(std::string_view text, absl::FunctionRef<void(std::string_view)> on_text,
             absl::FunctionRef<void(uint32_t)> on_token) const;

 private:
  const AddedToken* AtStartOf(std::string_view text) const;

  absl::flat_hash_map<std::string, AddedToken> tokens_;
  // For each first byte: the lengths of the tokens that start with it, longest first.
  std::array<std::set<size_t, std::greater<>>, 256> lengths_;
};

}  // namespace regatta
