#include "worker/data/cells.h"

#include <unicode/unistr.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/charconv.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "worker/text/unicode.h"

namespace regatta {
namespace {

constexpr std::array<std::string_view, 5> kSpaces = {" ", "\t", "\u00A0", "\u202F", "\u200B"};
constexpr std::array<std::string_view, 10> kMissing = {"",     "na", "n/a", "#n/a", "nan",
                                                       "null", "?",  "-",   "<na>", "."};
constexpr size_t kMaxNumberBytes = 400;

bool TakeSeparator(std::string_view& text, char mark) {
  const auto take = [&](std::string_view separator) {
    return absl::ConsumePrefix(&text, separator);
  };
  return take(mark == '.' ? "," : ".") || take("'") || std::ranges::any_of(kSpaces, take);
}

size_t TakeDigits(std::string_view& text, std::string& into) {
  const size_t count = std::ranges::find_if_not(text, absl::ascii_isdigit) - text.begin();
  into += text.substr(0, count);
  text.remove_prefix(count);
  return count;
}

}  // namespace

std::string_view Trimmed(std::string_view text) {
  const auto take = [&](std::string_view space) {
    return absl::ConsumePrefix(&text, space) || absl::ConsumeSuffix(&text, space);
  };
  const auto plain = [](char c) { return absl::ascii_isgraph(c); };
  while (!text.empty() && !(plain(text.front()) && plain(text.back()))) {
    if (!take("\n") && !std::ranges::any_of(kSpaces, take)) break;
  }
  return text;
}

std::string Folded(std::string_view text) {
  text = Trimmed(text);
  if (std::ranges::all_of(text, absl::ascii_isascii)) return absl::AsciiStrToLower(text);
  std::string folded;
  icu::UnicodeString::fromUTF8(text).foldCase().toUTF8String(folded);
  return InNormalForm("NFC", folded);
}

std::string CategoryKey(std::string_view text) {
  const std::optional<double> point = ParseNumber(text, '.');
  const std::optional<double> comma = ParseNumber(text, ',');
  // Beyond this, two codes could round to one number.
  constexpr size_t kExactDigits = 15;
  if ((!point && !comma) || text.size() > kExactDigits) return Folded(text);
  return absl::StrFormat("%.15g", point ? *point : *comma);
}

bool IsMissing(std::string_view text) {
  text = Trimmed(text);
  return std::ranges::any_of(
      kMissing, [&](std::string_view word) { return absl::EqualsIgnoreCase(text, word); });
}

std::optional<double> ParseNumber(std::string_view text, char mark) {
  text = Trimmed(text);
  if (text.size() > kMaxNumberBytes) return std::nullopt;
  const bool negative = absl::ConsumePrefix(&text, "-") || absl::ConsumePrefix(&text, "\u2212");
  if (!negative) absl::ConsumePrefix(&text, "+");
  std::string plain;
  const size_t first = TakeDigits(text, plain);
  while (first > 0 && first <= 3 && plain[0] != '0' && !text.empty() && text[0] != mark &&
         TakeSeparator(text, mark)) {
    if (TakeDigits(text, plain) != 3) return std::nullopt;
  }
  if (absl::ConsumePrefix(&text, {&mark, 1})) {
    plain += '.';
    TakeDigits(text, plain);
  }
  if (plain.empty() || (!text.empty() && absl::ascii_tolower(text[0]) != 'e')) return std::nullopt;
  plain += text;
  double value = 0;
  const auto [end, error] = absl::from_chars(plain.data(), plain.data() + plain.size(), value);
  const bool tiny = error == std::errc::result_out_of_range && value == 0;
  if (end != plain.data() + plain.size() || (error != std::errc() && !tiny)) return std::nullopt;
  return negative ? -value : value;
}

}  // namespace regatta
