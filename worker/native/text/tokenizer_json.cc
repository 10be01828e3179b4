#include "worker/native/text/tokenizer_json.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

using nlohmann::json;
using Prefix = SplitterSpec::Prefix;

constexpr int64_t kMaxId = 1 << 24;

absl::Status Unsupported(std::string_view part, std::string_view name) {
  return absl::FailedPreconditionError(
      absl::StrCat("the tokenizer's ", part, " ", Quoted(name),
                   " is not supported. Tokenise the text with transformers, and use data.tokens."));
}

std::string Word(const json& object, const char* key) {
  return FieldOr<std::string>(object, key, "");
}

absl::Status ReadNormalizer(const json& step, std::vector<NormalizerSpec>& steps) {
  using Kind = NormalizerSpec::Kind;
  const std::string type = Word(step, "type");
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    steps.push_back({Kind::kUnicode, type});
  } else if (type == "Prepend") {
    steps.push_back({Kind::kPrepend, Word(step, "prepend")});
  } else if (type == "Replace") {
    const std::string literal = Word(step.at("pattern"), "String");
    if (literal.empty()) return Unsupported("normalizer", "Replace with a Regex");
    steps.push_back({Kind::kReplace, literal, Word(step, "content")});
  } else {
    return Unsupported("normalizer", type);
  }
  return absl::OkStatus();
}

absl::StatusOr<SplitterSpec> ReadMetaspace(const json& step) {
  if (Word(step, "replacement") != kSpaceMark) {
    return Unsupported("Metaspace replacement", Word(step, "replacement"));
  }
  SplitterSpec splitter{SplitterSpec::Kind::kMetaspace};
  const std::string scheme = Word(step, "prepend_scheme");
  if (scheme != "never" && FieldOr(step, "add_prefix_space", true)) {
    splitter.prefix = scheme == "first" ? Prefix::kFirst : Prefix::kAlways;
  }
  if (FieldOr(step, "split", true)) {
    splitter.pattern = absl::StrCat(kSpaceMark, "[^", kSpaceMark, "]*");
  }
  return splitter;
}

absl::StatusOr<SplitterSpec> ReadSplitter(const json& step) {
  const std::string type = Word(step, "type");
  if (type == "Metaspace") return ReadMetaspace(step);
  if (type == "ByteLevel") {
    SplitterSpec splitter = ByteLevelSplitter(FieldOr(step, "add_prefix_space", true));
    if (!FieldOr(step, "use_regex", true)) splitter.pattern.clear();
    return splitter;
  }
  SplitterSpec splitter{SplitterSpec::Kind::kPattern};
  if (type == "Digits") {
    splitter.pattern = FieldOr(step, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)";
    return splitter;
  }
  if (type != "Split") return Unsupported("pre_tokenizer", type);
  // "invert" makes no difference to the behaviour "Isolated", so it is not read.
  if (Word(step, "behavior") != "Isolated") {
    return Unsupported("Split behavior", Word(step, "behavior"));
  }
  splitter.pattern = Word(step.at("pattern"), "Regex");
  for (const char c : Word(step.at("pattern"), "String")) {
    absl::StrAppend(&splitter.pattern, absl::ascii_ispunct(c) ? "\\" : "", std::string(1, c));
  }
  return splitter;
}

// The steps of `step`, with Sequences opened.
std::vector<const json*> Flatten(const json& step, const char* list) {
  std::vector<const json*> steps;
  for (std::vector<const json*> left = {&step}; !left.empty();) {
    const json& next = *left.back();
    left.pop_back();
    if (Word(next, "type") == "Sequence") {
      for (size_t i = next.at(list).size(); i > 0; --i) left.push_back(&next.at(list).at(i - 1));
    } else if (!next.is_null()) {
      steps.push_back(&next);
    }
  }
  return steps;
}

}  // namespace

const json& FieldOf(const json& object, const char* key) {
  static const json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

SplitterSpec ByteLevelSplitter(bool add_prefix_space) {
  return {SplitterSpec::Kind::kByteLevel,
          R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)",
          add_prefix_space ? Prefix::kAlways : Prefix::kNever};
}

absl::Status ReadVocabulary(const json& model, BpeSpec& bpe) {
  // Old files leave the type out.
  if (const std::string type = Word(model, "type");
      (!type.empty() && type != "BPE") || !model.contains("merges")) {
    return Unsupported("model", type);
  }
  for (const auto& [token, id] : model.at("vocab").get_ref<const json::object_t&>()) {
    const auto number = id.get<int64_t>();
    if (number < 0 || number >= kMaxId) return Unsupported("id", absl::StrCat(number));
    bpe.vocabulary[token] = number;
  }
  for (const json& merge : model.at("merges")) {
    if (merge.is_string()) {
      bpe.merges.push_back(absl::StrSplit(merge.get_ref<const std::string&>(), ' '));
    } else {
      bpe.merges.emplace_back(merge.at(0).get<std::string>(), merge.at(1).get<std::string>());
    }
  }
  return absl::OkStatus();
}

absl::Status ReadSteps(const json& file, TokenizerSpec& spec) {
  for (const json* step : Flatten(FieldOf(file, "normalizer"), "normalizers")) {
    RETURN_IF_ERROR(ReadNormalizer(*step, spec.normalizers));
  }
  for (const json* step : Flatten(FieldOf(file, "pre_tokenizer"), "pretokenizers")) {
    if (!spec.splitters.empty() && spec.splitters.back().kind == SplitterSpec::Kind::kByteLevel) {
      return Unsupported("pre_tokenizer after ByteLevel", Word(*step, "type"));
    }
    ASSIGN_OR_RETURN(spec.splitters.emplace_back(), ReadSplitter(*step));
  }
  const json& model = file.at("model");
  if (FieldOr(model, "dropout", 0.0) != 0) return Unsupported("option", "dropout");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!Word(model, affix).empty()) return Unsupported("option", affix);
  }
  spec.bpe.unknown = Word(model, "unk_token");
  spec.bpe.fuse_unknown = FieldOr(model, "fuse_unk", false);
  spec.bpe.byte_fallback = FieldOr(model, "byte_fallback", false);
  spec.bpe.ignore_merges = FieldOr(model, "ignore_merges", false);
  return absl::OkStatus();
}

}  // namespace regatta
