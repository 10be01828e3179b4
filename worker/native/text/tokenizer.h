#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "worker/native/text/added_tokens.h"
#include "worker/native/text/bpe.h"
#include "worker/native/text/tokenizer_spec.h"
#include "worker/native/text/unicode.h"

namespace regatta {

// Gives the ids that transformers' AutoTokenizer gives with add_special_tokens=False.
//
// Not thread-safe.
class Tokenizer {
 public:
  // From a model's folder. FailedPrecondition, naming it, if it has no tokenizer or one with a part
  // that Regatta does not support.
  static absl::StatusOr<Tokenizer> Load(const Path& folder);

  // Takes the next part of a document, in whole characters of valid UTF-8, and appends the ids that
  // no later part can change. After the `last` part, it appends all the rest. InvalidArgument if 64
  // MiB go by without a break between words.
  absl::Status Encode(std::string_view part, bool last, std::vector<uint32_t>& ids);

  // The token between two documents. FailedPrecondition if the model names none.
  absl::StatusOr<uint32_t> EndOfText() const;
  // One more than the largest id.
  uint32_t size() const { return spec_.size; }
  const std::string& model_type() const { return spec_.model_type; }

 private:
  // What comes before a piece of text: the document's start, a cut by FindCut that must not affect
  // the ids, or a token or a word.
  enum class After { kStart, kCut, kOther };

  Tokenizer(TokenizerSpec spec, Bpe bpe) : spec_(std::move(spec)), bpe_(std::move(bpe)) {}

  size_t FindCut(std::string_view text);
  void EncodeWhole(std::string_view text, After after, std::vector<uint32_t>& ids);
  std::string Normalized(std::string_view text, After after) const;
  void SplitFrom(size_t step, std::string_view text, After after, std::vector<uint32_t>& ids);

  TokenizerSpec spec_;
  Bpe bpe_;
  // One for each splitter.
  std::vector<std::optional<Pattern>> patterns_;
  // The added tokens that are looked for before the normalisers run, and those looked for
  // afterwards.
  AddedTokens raw_tokens_;
  AddedTokens normal_tokens_;

  std::string pending_;
  After pending_after_ = After::kStart;
};

}  // namespace regatta
