#include "worker/native/text/unicode.h"

#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/regex.h>
#include <unicode/uniset.h>
#include <unicode/utf8.h>

#include <new>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace regatta {
namespace {

// Given valid text, ICU can only run out of memory.
void ExpectSuccess(UErrorCode error) {
  if (U_FAILURE(error)) throw std::bad_alloc();
}

std::string Normalize(const icu::Normalizer2& normalizer, std::string_view text) {
  UErrorCode error = U_ZERO_ERROR;
  std::string normal;
  icu::StringByteSink<std::string> sink(&normal);
  normalizer.normalizeUTF8(0, text, sink, nullptr, error);
  ExpectSuccess(error);
  return normal;
}

}  // namespace

struct Pattern::State {
  std::unique_ptr<icu::RegexMatcher> matcher;
  // ICU matches UTF-16 much faster than UTF-8.
  icu::UnicodeString text;
};

absl::StatusOr<Pattern> Pattern::Compile(const std::string& expression) {
  UErrorCode error = U_ZERO_ERROR;
  Pattern pattern;
  pattern.state_ = std::make_shared<State>();
  // These flags give ^, $ and . the meaning they have in the tokenizers library.
  pattern.state_->matcher = std::make_unique<icu::RegexMatcher>(
      icu::UnicodeString::fromUTF8(expression), UREGEX_MULTILINE | UREGEX_UNIX_LINES, error);
  // A long run of spaces needs more than the default.
  pattern.state_->matcher->setStackLimit(0, error);
  if (U_SUCCESS(error)) return pattern;
  return absl::FailedPreconditionError(absl::StrCat(
      "the tokenizer's pattern ", Quoted(expression), " is not supported (", u_errorName(error),
      "). Tokenise the text with transformers, and use data.tokens."));
}

void Pattern::Split(std::string_view text, absl::FunctionRef<void(std::string_view)> on_piece) {
  state_->text = icu::UnicodeString::fromUTF8(text);
  icu::RegexMatcher& matcher = state_->matcher->reset(state_->text);
  int32_t unit = 0;
  const auto report_until = [&](int32_t end) {
    size_t bytes = 0;
    while (unit < end) {
      const size_t start = bytes;
      U8_FWD_1_UNSAFE(text, bytes);
      unit += bytes - start == 4 ? 2 : 1;
    }
    if (bytes > 0) on_piece(text.substr(0, bytes));
    text.remove_prefix(bytes);
  };
  UErrorCode error = U_ZERO_ERROR;
  while (matcher.find(error)) {
    report_until(matcher.start(error));
    report_until(matcher.end(error));
  }
  ExpectSuccess(error);
  if (!text.empty()) on_piece(text);
}

std::string InNormalForm(std::string_view form, std::string_view text) {
  UErrorCode error = U_ZERO_ERROR;
  const icu::Normalizer2* normalizer =
      icu::Normalizer2::getInstance(nullptr, absl::StrContains(form, 'K') ? "nfkc" : "nfc",
                                    form.ends_with('C') ? UNORM2_COMPOSE : UNORM2_DECOMPOSE, error);
  ExpectSuccess(error);
  static const icu::UnicodeSet* const kKnown =
      (new icu::UnicodeSet(u"[:age=9.0:]", error))->freeze();
  ExpectSuccess(error);
  return Normalize(icu::FilteredNormalizer2(*normalizer, *kKnown), text);
}

std::string LookalikeKey(std::string_view text) {
  UErrorCode error = U_ZERO_ERROR;
  const icu::Normalizer2* normalizer = icu::Normalizer2::getNFKCCasefoldInstance(error);
  ExpectSuccess(error);
  return Normalize(*normalizer, text);
}

}  // namespace regatta
