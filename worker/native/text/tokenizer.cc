#include "worker/native/text/tokenizer.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr size_t kMaxPendingBytes = 64 << 20;
// How much text FindCut tries on each side of a cut. It is far more than a token's length.
constexpr size_t kContextBytes = 512;
constexpr int kMaxCutTrials = 50;

// `at`, or the start of the character that it is in.
size_t CharacterStart(std::string_view text, size_t at) {
  while (at < text.size() && (static_cast<uint8_t>(text[at]) & 0xC0) == 0x80) --at;
  return at;
}

// Whether `at` is the end of a word or the start of a line.
bool IsBreak(std::string_view text, size_t at) {
  return absl::ascii_isspace(text[at]) ? !absl::ascii_isspace(text[at - 1]) : text[at - 1] == '\n';
}

}  // namespace

absl::StatusOr<Tokenizer> Tokenizer::Load(const Path& folder) {
  const auto load = [&]() -> absl::StatusOr<Tokenizer> {
    ASSIGN_OR_RETURN(TokenizerSpec spec, ReadTokenizerSpec(folder));
    const bool byte_level =
        !spec.splitters.empty() && spec.splitters.back().kind == SplitterSpec::Kind::kByteLevel;
    ASSIGN_OR_RETURN(Bpe bpe, Bpe::Make(std::exchange(spec.bpe, {}), byte_level));
    Tokenizer made(std::move(spec), std::move(bpe));
    for (const SplitterSpec& splitter : made.spec_.splitters) {
      made.patterns_.emplace_back();
      if (splitter.pattern.empty()) continue;
      ASSIGN_OR_RETURN(made.patterns_.back(), Pattern::Compile(splitter.pattern));
    }
    for (AddedToken token : made.spec_.added) {
      if (token.normalized) token.content = made.Normalized(token.content, After::kStart);
      (token.normalized ? made.normal_tokens_ : made.raw_tokens_).Add(token);
    }
    return made;
  };
  absl::StatusOr<Tokenizer> loaded = load();
  RETURN_IF_ERROR(Prefixed(folder.string(), loaded.status()));
  return loaded;
}

absl::StatusOr<uint32_t> Tokenizer::EndOfText() const {
  if (spec_.end_of_text) return *spec_.end_of_text;
  return absl::FailedPreconditionError(
      "the tokenizer has no end-of-text token to put between documents. Set eos_token in its "
      "tokenizer_config.json.");
}

absl::Status Tokenizer::Encode(std::string_view part, bool last, std::vector<uint32_t>& ids) {
  pending_ += part;
  if (pending_.size() > kMaxPendingBytes) {
    return absl::InvalidArgumentError(absl::StrCat("the text goes on for more than ",
                                                   FormatBytes(kMaxPendingBytes),
                                                   " without a break. Split it into lines."));
  }
  const size_t end = last ? pending_.size() : FindCut(pending_);
  EncodeWhole(std::string_view(pending_).substr(0, end), pending_after_, ids);
  pending_.erase(0, end);
  if (last || end > 0) pending_after_ = last ? After::kStart : After::kCut;
  return absl::OkStatus();
}

// A place near the end of `text` where it can be cut without changing its ids, or 0. Which breaks
// are safe depends on the patterns, the merges and the added tokens, so each is tried on the text
// around it.
size_t Tokenizer::FindCut(std::string_view text) {
  if (text.size() < 2 * kContextBytes) return 0;
  int trials = 0;
  for (size_t at = text.size() - kContextBytes; at > kContextBytes; --at) {
    if (!IsBreak(text, at)) continue;
    const size_t begin = CharacterStart(text, at - kContextBytes);
    const size_t end = CharacterStart(text, at + kContextBytes);
    std::vector<uint32_t> whole;
    std::vector<uint32_t> parts;
    EncodeWhole(text.substr(begin, end - begin), After::kCut, whole);
    EncodeWhole(text.substr(begin, at - begin), After::kCut, parts);
    EncodeWhole(text.substr(at, end - at), After::kCut, parts);
    if (whole == parts) return at;
    if (++trials == kMaxCutTrials) break;
  }
  return 0;
}

void Tokenizer::EncodeWhole(std::string_view text, After after, std::vector<uint32_t>& ids) {
  const auto on_token = [&](uint32_t id) {
    ids.push_back(id);
    after = After::kOther;
  };
  const auto on_normal = [&](std::string_view piece) { SplitFrom(0, piece, after, ids); };
  const auto on_raw = [&](std::string_view piece) {
    normal_tokens_.Split(Normalized(piece, after), on_normal, on_token);
  };
  raw_tokens_.Split(text, on_raw, on_token);
}

std::string Tokenizer::Normalized(std::string_view text, After after) const {
  std::string normal(text);
  for (const NormalizerSpec& step : spec_.normalizers) {
    switch (step.kind) {
      case NormalizerSpec::Kind::kUnicode:
        normal = InNormalForm(step.text, normal);
        break;
      case NormalizerSpec::Kind::kPrepend:
        if (after != After::kCut && !normal.empty()) normal.insert(0, step.text);
        break;
      case NormalizerSpec::Kind::kReplace:
        absl::StrReplaceAll({{step.text, step.replacement}}, &normal);
        break;
    }
  }
  return normal;
}

void Tokenizer::SplitFrom(size_t step, std::string_view text, After after,
                          std::vector<uint32_t>& ids) {
  if (step == spec_.splitters.size()) return bpe_.Encode(text, ids);
  const SplitterSpec& splitter = spec_.splitters[step];
  std::string rewritten;
  std::string_view space = " ";
  if (splitter.kind == SplitterSpec::Kind::kMetaspace) {
    space = kSpaceMark;
    text = rewritten = absl::StrReplaceAll(text, {{" ", space}});
  }
  const bool prefixed =
      splitter.prefix == SplitterSpec::Prefix::kAlways
          ? after != After::kCut
          : splitter.prefix == SplitterSpec::Prefix::kFirst && after == After::kStart;
  if (prefixed && !text.starts_with(space)) text = rewritten = absl::StrCat(space, text);
  const auto on_piece = [&](std::string_view piece) {
    SplitFrom(step + 1, piece, std::exchange(after, After::kOther), ids);
  };
  std::optional<Pattern>& pattern = patterns_[step];
  if (pattern) return pattern->Split(text, on_piece);
  on_piece(text);
}

}  // namespace regatta
