#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "worker/native/text/tokenizer_spec.h"

namespace regatta {

// Byte-pair encoding of one word, in O(n log n). Not thread-safe: it remembers the words it saw.
class Bpe {
 public:
  // With `byte_level`, the vocabulary spells each byte as one character, as GPT-2's does.
  // FailedPrecondition if a merge or the unknown token is not in the vocabulary.
  static absl::StatusOr<Bpe> Make(BpeSpec spec, bool byte_level);

  // Appends to `ids`.
  void Encode(std::string_view word, std::vector<uint32_t>& ids);

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  struct Merge {
    uint32_t rank;
    uint32_t id;
  };

  uint32_t IdOf(std::string_view token) const;
  bool MarksStartWords() const;
  void EncodeRemembering(std::string_view word, std::vector<uint32_t>& ids);
  std::vector<uint32_t> EncodeAfresh(std::string_view word) const;
  std::vector<uint32_t> Characters(std::string_view word) const;
  void ApplyMerges(std::vector<uint32_t>& ids) const;

  BpeSpec spec_;
  bool byte_level_ = false;
  bool marks_start_words_ = false;
  uint32_t unknown_ = kNone;
  // The ids of the byte tokens, "<0x00>" and so on, which spell characters outside the vocabulary.
  std::array<uint32_t, 256> fallback_{};
  absl::flat_hash_map<std::pair<uint32_t, uint32_t>, Merge> merges_;
  absl::flat_hash_map<std::string, std::vector<uint32_t>> remembered_;
};

}  // namespace regatta
