#include "worker/native/text/added_tokens.h"

#include <unicode/uchar.h>
#include <unicode/utf8.h>

namespace regatta {
namespace {

// These two remove a character from `text`, which is valid UTF-8 and not empty, and return it.
UChar32 TakeFirst(std::string_view& text) {
  size_t length = 0;
  UChar32 code = 0;
  U8_NEXT_UNSAFE(text, length, code);
  text.remove_prefix(length);
  return code;
}

UChar32 TakeLast(std::string_view& text) {
  size_t start = text.size();
  U8_BACK_1_UNSAFE(text, start);
  std::string_view last = text.substr(start);
  text = text.substr(0, start);
  return TakeFirst(last);
}

// The \w of a regular expression.
bool IsWordCharacter(UChar32 code) {
  return u_isUAlphabetic(code) || u_hasBinaryProperty(code, UCHAR_JOIN_CONTROL) ||
         (U_GET_GC_MASK(code) & (U_GC_M_MASK | U_GC_ND_MASK | U_GC_PC_MASK)) != 0;
}

bool StandsAlone(std::string_view before, std::string_view after) {
  return (before.empty() || !IsWordCharacter(TakeLast(before))) &&
         (after.empty() || !IsWordCharacter(TakeFirst(after)));
}

std::string_view Stripped(std::string_view text, UChar32 (*take)(std::string_view&)) {
  for (std::string_view rest = text; !rest.empty() && u_isUWhiteSpace(take(rest));) text = rest;
  return text;
}

}  // namespace

void AddedTokens::Add(const AddedToken& token) {
  if (token.content.empty()) return;
  tokens_.try_emplace(token.content, token);
  lengths_[static_cast<uint8_t>(token.content[0])].insert(token.content.size());
}

const AddedToken* AddedTokens::AtStartOf(std::string_view text) const {
  for (const size_t length : lengths_[static_cast<uint8_t>(text[0])]) {
    const auto found = tokens_.find(text.substr(0, length));
    if (found != tokens_.end()) return &found->second;
  }
  return nullptr;
}

void AddedTokens::Split(std::string_view text, absl::FunctionRef<void(std::string_view)> on_text,
                        absl::FunctionRef<void(uint32_t)> on_token) const {
  size_t reported = 0;
  for (size_t at = 0; at < text.size() && !tokens_.empty();) {
    const AddedToken* token = AtStartOf(text.substr(at));
    const size_t start = at;
    at += token == nullptr ? 1 : token->content.size();
    if (token == nullptr) continue;
    const std::string_view after = text.substr(at);
    if (token->single_word && !StandsAlone(text.substr(0, start), after)) continue;
    // A token may start within the white space that the one before it took.
    std::string_view before = reported < start ? text.substr(reported, start - reported) : "";
    if (token->lstrip) before = Stripped(before, TakeLast);
    if (!before.empty()) on_text(before);
    on_token(token->id);
    reported = text.size() - (token->rstrip ? Stripped(after, TakeFirst) : after).size();
  }
  if (reported < text.size()) on_text(text.substr(reported));
}

}  // namespace regatta
