// A tokenizer as data: what a model's folder says, with transformers' defaults filled in.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "common/base/file.h"

namespace regatta {

// SentencePiece's stand-in for a space.
inline constexpr std::string_view kSpaceMark = "\u2581";

// Rewrites text before it is split.
struct NormalizerSpec {
  enum class Kind { kUnicode, kPrepend, kReplace };
  Kind kind;
  // According to `kind`: the normal form, such as "NFC"; the prefix; or the text that is replaced.
  std::string text;
  std::string replacement = {};
};

// Cuts text into the words that BPE works within.
struct SplitterSpec {
  enum class Kind { kPattern, kByteLevel, kMetaspace };
  // Where a space is put first: nowhere, at a document's start, or after added tokens too.
  enum class Prefix { kNever, kFirst, kAlways };
  Kind kind;
  // A regular expression. Each match is a word, and so is what lies between two. May be empty.
  std::string pattern = {};
  Prefix prefix = Prefix::kNever;
};

struct BpeSpec {
  absl::flat_hash_map<std::string, uint32_t> vocabulary;
  // The merges in order of priority: the first is applied first.
  std::vector<std::pair<std::string, std::string>> merges;
  std::string unknown;
  bool fuse_unknown = false;
  bool byte_fallback = false;
  bool ignore_merges = false;
};

// A token that is matched in the text as it stands, and is never split.
struct AddedToken {
  std::string content;
  uint32_t id = 0;
  bool special = false;
  bool normalized = false;
  bool single_word = false;
  bool lstrip = false;
  bool rstrip = false;
};

struct TokenizerSpec {
  std::vector<AddedToken> added;
  std::vector<NormalizerSpec> normalizers;
  // Only the last can be kByteLevel.
  std::vector<SplitterSpec> splitters;
  BpeSpec bpe;
  std::optional<uint32_t> end_of_text;
  // One more than the largest id.
  uint32_t size = 0;
  // The `model_type` of config.json. May be empty.
  std::string model_type;
};

// FailedPrecondition if the folder has no tokenizer, or one with an unsupported part.
absl::StatusOr<TokenizerSpec> ReadTokenizerSpec(const Path& folder);

}  // namespace regatta
