#include "worker/native/data/cells.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/charconv.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/job/readings.h"
#include "worker/native/text/unicode.h"

namespace regatta {
namespace {

constexpr std::array<std::string_view, 5> kSpaces = {" ", "\t", "\u00A0", "\u202F", "\u200B"};
constexpr std::array<std::string_view, 8> kMissing = {"",    "na",   "n/a", "#n/a",
                                                      "nan", "null", "?",   "<na>"};
constexpr std::array<std::string_view, 6> kUnits = {"%", "$", "€", "£", "¥", "₹"};
// With more digits than this, two codes could round to one number.
constexpr size_t kExactDigits = 15;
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

std::string Folded(std::string_view text) { return CaseFolded(Trimmed(text)); }

std::string Literal(std::string_view text) {
  text = Trimmed(text);
  return std::ranges::all_of(text, absl::ascii_isascii) ? std::string(text)
                                                        : InNormalForm("NFC", text);
}

std::string WithoutZeroDecimals(std::string_view text) {
  const size_t mark = text.find_first_of(".,");
  // Three digits after the mark could be thousands, and a leading zero makes the text a code.
  const bool doubtful =
      mark == text.npos || text.size() == mark + 4 || (mark > 1 && text[0] == '0');
  const std::optional<double> value = doubtful ? std::nullopt : ParseNumber(text, text[mark]);
  if (!value || *value != std::floor(*value) || std::abs(*value) >= 1e15) return std::string(text);
  return absl::StrCat(static_cast<int64_t>(*value));
}

bool IsPlaceholder(std::string_view text) {
  text = Trimmed(text);
  return text == "-" || text == "." || absl::EqualsIgnoreCase(text, "none");
}

std::string_view TakeUnit(std::string& cell) {
  for (const std::string_view unit : kUnits) {
    const size_t at = cell.find(unit);
    // A unit stands at one end of the cell, or after the number's minus sign.
    if (at == cell.npos || (at > 1 && at + unit.size() != cell.size()) ||
        (at == 1 && cell.size() > 1 + unit.size() && cell[0] != '-'))
      continue;
    cell.erase(at, unit.size());
    return unit;
  }
  return "";
}

std::string Format0Key(std::string_view text) {
  const std::optional<double> point = ParseNumber(text, '.');
  const std::optional<double> comma = ParseNumber(text, ',');
  if ((!point && !comma) || text.size() > kExactDigits) return Folded(text);
  return absl::StrFormat("%.15g", point ? *point : *comma);
}

bool IsFormat0Missing(std::string_view text) {
  return IsMissing(text) || (IsPlaceholder(text) && Trimmed(text).size() == 1);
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
