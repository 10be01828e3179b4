#include "worker/native/text/tokenizer_spec.h"

#include <algorithm>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/text/tokenizer_json.h"

namespace regatta {
namespace {

using nlohmann::json;

constexpr size_t kMaxFileBytes = 256 << 20;

// transformers builds the GPT-2 and Llama tokenizers from the vocabulary and the merges alone, and
// ignores the steps that tokenizer.json lists.
enum class Family { kGpt2, kLlama, kAsWritten };

// A tokenizer's JSON files. Each is null if the file is not there.
struct Files {
  json model_config;
  json config;
  json tokenizer;
  json special_tokens;
  json added_tokens;
};

absl::StatusOr<json> ReadJson(const Path& path) {
  if (!Exists(path)) return json();
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, kMaxFileBytes));
  json parsed = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (parsed.is_object()) return parsed;
  return absl::FailedPreconditionError(
      absl::StrCat(path.filename().string(), " is not a JSON object. Save or download it again."));
}

// vocab.json and merges.txt, as the "model" of a tokenizer.json.
absl::StatusOr<json> ReadOldModel(const Path& folder) {
  if (!Exists(folder / "vocab.json") || !Exists(folder / "merges.txt")) {
    return absl::FailedPreconditionError(
        "it has no tokenizer.json, nor vocab.json and merges.txt. Save the model's tokenizer there "
        "with transformers' save_pretrained.");
  }
  json model = {{"merges", json::array()}};
  ASSIGN_OR_RETURN(model["vocab"], ReadJson(folder / "vocab.json"));
  ASSIGN_OR_RETURN(const std::string merges, ReadWholeFile(folder / "merges.txt", kMaxFileBytes));
  for (const std::string_view line :
       absl::StrSplit(merges, absl::ByAnyChar("\r\n"), absl::SkipEmpty())) {
    if (!line.starts_with("#version")) model["merges"].push_back(line);
  }
  return model;
}

Family FamilyOf(const Files& files) {
  const auto named = FieldOr(files.config, "tokenizer_class",
                             FieldOr<std::string>(files.model_config, "tokenizer_class", ""));
  const std::string_view name = absl::StripSuffix(named, "Fast");
  if (name == "GPT2Tokenizer" || files.tokenizer.is_null() ||
      (name.empty() && FieldOf(files.model_config, "model_type") == "gpt2")) {
    return Family::kGpt2;
  }
  // Some byte-level tokenizers claim the class wrongly.
  const bool bytes = FieldOf(FieldOf(files.tokenizer, "decoder"), "type") == "ByteLevel";
  return name == "LlamaTokenizer" && !bytes ? Family::kLlama : Family::kAsWritten;
}

absl::Status ChooseSteps(Family family, const Files& files, TokenizerSpec& spec) {
  if (family == Family::kAsWritten) return ReadSteps(files.tokenizer, spec);
  const bool space = FieldOr(files.config, "add_prefix_space", family == Family::kLlama);
  if (family == Family::kGpt2) {
    spec.splitters = {ByteLevelSplitter(space)};
    return absl::OkStatus();
  }
  spec.bpe.byte_fallback = true;
  spec.splitters = {{SplitterSpec::Kind::kMetaspace}};
  if (space) {
    spec.splitters[0].prefix = FieldOr(files.config, "legacy", false)
                                   ? SplitterSpec::Prefix::kAlways
                                   : SplitterSpec::Prefix::kFirst;
  }
  return absl::OkStatus();
}

// From a string, or from an object with its options.
AddedToken ReadToken(const json& token, bool special) {
  special = FieldOr(token, "special", special);
  return {.content = (token.is_string() ? token : token.at("content")).get<std::string>(),
          .special = special,
          .normalized = FieldOr(token, "normalized", !special),
          .single_word = FieldOr(token, "single_word", false),
          .lstrip = FieldOr(token, "lstrip", false),
          .rstrip = FieldOr(token, "rstrip", false)};
}

// The special tokens, each with its role such as "eos_token", in the order in which transformers
// adds them.
std::vector<std::pair<std::string, AddedToken>> NamedTokens(Family family, const Files& files) {
  std::map<std::string, json> roles;
  if (family == Family::kGpt2) {
    for (const char* role : {"bos_token", "eos_token", "unk_token"}) roles[role] = "<|endoftext|>";
  }
  if (family == Family::kLlama) {
    roles = {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
  }
  const bool modern = files.config.contains("added_tokens_decoder");
  for (const json* source : {&files.config, modern ? &files.config : &files.special_tokens}) {
    for (const auto& [key, value] : source->items()) {
      const bool is_role = key.ends_with("_token") || key.ends_with("_special_tokens");
      if (is_role && !value.is_boolean()) roles[key] = value;
    }
  }
  std::vector<std::pair<std::string, AddedToken>> tokens;
  for (const auto& [role, value] : roles) {
    for (const json& token : role.ends_with("_token") ? json::array({value}) : value) {
      if (!token.is_null()) tokens.emplace_back(role, ReadToken(token, /*special=*/true));
    }
  }
  constexpr std::string_view kOrder =
      "bos_token eos_token unk_token sep_token pad_token cls_token mask_token";
  std::ranges::stable_sort(tokens, {}, [&](const auto& named) { return kOrder.find(named.first); });
  return tokens;
}

// The added tokens, by the ids that the files give them.
std::map<int64_t, AddedToken> ListedTokens(Family family, const Files& files) {
  std::map<int64_t, AddedToken> tokens;
  const json& modern = FieldOf(files.config, "added_tokens_decoder");
  if (modern.is_null()) {
    for (const auto& [content, id] : files.added_tokens.items()) {
      tokens[id.get<int64_t>()] = ReadToken(content, /*special=*/false);
    }
  }
  if (modern.is_null() || family == Family::kAsWritten) {
    for (const json& token : FieldOf(files.tokenizer, "added_tokens")) {
      tokens[token.at("id").get<int64_t>()] = ReadToken(token, /*special=*/false);
    }
  }
  for (const auto& [key, token] : modern.items()) {
    if (int64_t id = 0; absl::SimpleAtoi(key, &id)) tokens[id] = ReadToken(token, false);
  }
  return tokens;
}

// As in the tokenizers library, a token outside the vocabulary gets the next id that is free.
void AddTokens(Family family, const Files& files, TokenizerSpec& spec) {
  absl::flat_hash_map<std::string, uint32_t> ids;
  auto next = static_cast<uint32_t>(spec.bpe.vocabulary.size());
  const bool split_special = FieldOr(files.config, "split_special_tokens", false);
  const auto add = [&](AddedToken token) {
    if (token.content.empty() || ids.contains(token.content)) return;
    const auto known = spec.bpe.vocabulary.find(token.content);
    token.id = ids[token.content] = known == spec.bpe.vocabulary.end() ? next++ : known->second;
    if (!split_special || !token.special) spec.added.push_back(std::move(token));
  };
  for (const auto& [id, token] : ListedTokens(family, files)) add(token);
  for (const auto& [role, token] : NamedTokens(family, files)) {
    add(token);
    if (role == "eos_token" && !token.content.empty()) spec.end_of_text = ids[token.content];
  }
  spec.size = next;
  for (const auto& [token, id] : spec.bpe.vocabulary) spec.size = std::max(spec.size, id + 1);
  if (spec.end_of_text) return;
  // One id, or a list of them.
  for (const json& id : FieldOf(files.model_config, "eos_token_id")) {
    if (!spec.end_of_text && id.get<uint64_t>() < spec.size) spec.end_of_text = id.get<uint32_t>();
  }
}

absl::StatusOr<TokenizerSpec> Read(const Path& folder) {
  Files files;
  ASSIGN_OR_RETURN(files.model_config, ReadJson(folder / "config.json"));
  ASSIGN_OR_RETURN(files.config, ReadJson(folder / "tokenizer_config.json"));
  ASSIGN_OR_RETURN(files.tokenizer, ReadJson(folder / "tokenizer.json"));
  ASSIGN_OR_RETURN(files.special_tokens, ReadJson(folder / "special_tokens_map.json"));
  ASSIGN_OR_RETURN(files.added_tokens, ReadJson(folder / "added_tokens.json"));
  const Family family = FamilyOf(files);
  if (files.tokenizer.is_null()) {
    ASSIGN_OR_RETURN(files.tokenizer["model"], ReadOldModel(folder));
  }
  TokenizerSpec spec;
  spec.model_type = FieldOr<std::string>(files.model_config, "model_type", "");
  RETURN_IF_ERROR(ReadVocabulary(files.tokenizer.at("model"), spec.bpe));
  RETURN_IF_ERROR(ChooseSteps(family, files, spec));
  AddTokens(family, files, spec);
  return spec;
}

}  // namespace

absl::StatusOr<TokenizerSpec> ReadTokenizerSpec(const Path& folder) {
  try {
    return Read(folder);
  } catch (const json::exception& error) {
    return absl::FailedPreconditionError(absl::StrCat("the tokenizer's files are malformed (",
                                                      Printable(error.what(), 200),
                                                      "). Save or download them again."));
  }
}

}  // namespace regatta
