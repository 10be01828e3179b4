#include "common/base/text.h"

#include <unicode/utf8.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace regatta {
namespace {

constexpr size_t kMaxIdLength = 128;
constexpr size_t kMaxQuotedLength = 80;

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replace, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

// Whether `part` can be had by dropping letters from `whole`, as "lr" from "learning_rate".
bool Abbreviates(std::string_view part, std::string_view whole) {
  size_t found = 0;
  for (const char letter : whole) {
    if (found < part.size() && part[found] == letter) ++found;
  }
  return found == part.size();
}

}  // namespace

size_t Utf8Length(std::string_view text) {
  if (text.empty()) return 0;
  size_t length = 0;
  UChar32 code = 0;
  U8_NEXT(text, length, text.size(), code);  // NOLINT(bugprone-inc-dec-in-conditions): ICU's macro.
  return code < 0 ? 0 : length;
}

std::string Printable(std::string_view text, size_t limit) {
  std::string out;
  while (!text.empty() && out.size() < limit) {
    const size_t length = Utf8Length(text);
    const auto lead = static_cast<uint8_t>(text[0]);
    const bool c1_control = length == 2 && lead == 0xC2 && static_cast<uint8_t>(text[1]) < 0xA0;
    if (length == 0 || lead < 0x20 || lead == 0x7F || c1_control) {
      absl::StrAppendFormat(&out, "\\x%02x", lead);
      text.remove_prefix(1);
    } else {
      out += text.substr(0, length);
      text.remove_prefix(length);
    }
  }
  return text.empty() ? out : out + "...";
}

std::string Quoted(std::string_view text) {
  return absl::StrCat("\"", Printable(text, kMaxQuotedLength), "\"");
}

std::string Nearest(std::string_view word, const std::vector<std::string>& choices) {
  const std::string lower = absl::AsciiStrToLower(word.substr(0, kMaxQuotedLength));
  return std::ranges::min(choices, {}, [&](const std::string& choice) {
    const size_t distance = EditDistance(lower, choice);
    // A slip of the finger beats an abbreviation, which beats everything else.
    const bool related = Abbreviates(choice, lower) || Abbreviates(lower, choice);
    return std::pair(related ? std::min<size_t>(distance, 3) : distance, distance);
  });
}

std::string SuggestChoice(std::string_view word, const std::vector<std::string>& choices) {
  if (choices.size() == 1) return absl::StrCat("The only choice is \"", choices[0], "\".");
  const std::string nearest = Nearest(word, choices);
  const std::string lower = absl::AsciiStrToLower(word.substr(0, kMaxQuotedLength));
  // A word that starts alike may differ more, as "float32" does from "fp32".
  const size_t fifths = lower.starts_with(nearest.substr(0, 1)) ? 3 : 2;
  const bool close =
      EditDistance(lower, nearest) <= std::max<size_t>(2, lower.size() * fifths / 5) ||
      Abbreviates(nearest, lower) || Abbreviates(lower, nearest);
  return absl::StrCat(close ? "Did you mean \"" + nearest + "\"? " : "", "The choices are ",
                      absl::StrJoin(choices, ", "), ".");
}

absl::Status CheckId(std::string_view id) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
  };
  if (!id.empty() && id.size() <= kMaxIdLength && absl::ascii_isalnum(id[0]) &&
      std::ranges::all_of(id, allowed)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is not a valid id. Use 1 to %d letters, digits, '.', '_' and '-', starting with a letter "
      "or digit.",
      Quoted(id), kMaxIdLength));
}

std::string Slug(std::string_view name) {
  std::string slug;
  for (const char c : name.substr(0, 32)) {
    if (absl::ascii_isalnum(c)) {
      slug += absl::ascii_tolower(c);
    } else if (!slug.empty() && slug.back() != '-') {
      slug += '-';
    }
  }
  if (slug.ends_with('-')) slug.pop_back();
  return slug.empty() ? "job" : slug;
}

std::string Counted(uint64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1024) return Counted(bytes, "byte");
  constexpr std::array<const char*, 4> kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return absl::StrFormat("%.1f %s", value, kUnits[unit]);
}

std::string FormatSeconds(double seconds) {
  if (seconds < 9.95) return absl::StrFormat("%.1f s", seconds);
  if (seconds < 120) return absl::StrFormat("%.0f s", seconds);
  if (seconds < 7200) return absl::StrFormat("%.0f min", seconds / 60);
  return absl::StrFormat("%.1f h", seconds / 3600);
}

absl::Status Prefixed(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

}  // namespace regatta
