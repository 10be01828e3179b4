#include "common/job/readings.h"

#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

// The most names that one message lists.
constexpr size_t kNamesShown = 10;

constexpr auto kRowNumberNames = std::to_array<std::string_view>(
    {"#",        "no",           "nr",    "num",    "number",    "idx",     "obs",      "row",
     "rowid",    "rowno",        "rownr", "rownum", "rownumber", "rowname", "rownames", "serial",
     "serialno", "serialnumber", "sno",   "slno",   "srno",      "level0"});

// The job's source and its field `name`, if it has one.
std::pair<const google::protobuf::Message*, const google::protobuf::FieldDescriptor*> SourceField(
    const v1::JobSpec& job, std::string_view name) {
  const auto* kind = v1::Data::descriptor()->FindFieldByName(KindOf(job.data()));
  if (kind == nullptr || kind->message_type() == nullptr) return {};
  const auto* field = kind->message_type()->FindFieldByName(name);
  if (field == nullptr || !field->is_repeated()) return {};
  return {&v1::Data::GetReflection()->GetMessage(job.data(), kind), field};
}

// As people write it, with a space after each comma and colon.
std::string OnOneLine(const Json& value) {
  if (value.is_primitive()) return PrintDocument(value);
  std::vector<std::string> parts;
  for (const auto& [key, part] : value.items()) {
    if (parts.size() == kValuesOffered) {
      parts.emplace_back("...");
      break;
    }
    parts.push_back((value.is_object() ? OnOneLine(key) + ": " : "") + OnOneLine(part));
  }
  const std::string joined = absl::StrJoin(parts, ", ");
  return value.is_object() ? "{" + joined + "}" : "[" + joined + "]";
}

}  // namespace

std::vector<std::string> DeclaredClasses(const v1::JobSpec& job) {
  const auto [source, field] = SourceField(job, "classes");
  if (source == nullptr) return {};
  const auto names = source->GetReflection()->GetRepeatedFieldRef<std::string>(*source, field);
  return {names.begin(), names.end()};
}

std::map<std::string, std::string> LabelMapOf(const v1::JobSpec& job) {
  std::map<std::string, std::string> map;
  const auto [source, field] = SourceField(job, "label_map");
  for (int i = 0; source != nullptr && i < source->GetReflection()->FieldSize(*source, field);
       ++i) {
    const auto& entry = source->GetReflection()->GetRepeatedMessage(*source, field, i);
    map[entry.GetReflection()->GetString(entry, field->message_type()->map_key())] =
        entry.GetReflection()->GetString(entry, field->message_type()->map_value());
  }
  return map;
}

std::string SourceName(const v1::JobSpec& job) { return absl::StrCat("data.", KindOf(job.data())); }

std::string OfferReadings(std::string_view source, const std::vector<Reading>& readings) {
  const auto offer = [](std::string* out, const Reading& reading) {
    absl::StrAppend(out, "\"", reading.field, "\": ", Printable(OnOneLine(reading.value), 700), " ",
                    reading.condition);
  };
  return absl::StrCat("In ", source, ", write ", absl::StrJoin(readings, ", or ", offer), ".");
}

std::string ListSome(const std::vector<std::string>& names) {
  const size_t shown = std::min(names.size(), kNamesShown);
  const std::string list =
      absl::StrJoin(std::span(names).first(shown), ", ",
                    [](std::string* out, const std::string& name) { *out += Quoted(name); });
  return shown == names.size() ? list : absl::StrCat(list, " and ", names.size() - shown, " more");
}

std::string CaseFolded(std::string_view text) {
  if (std::ranges::all_of(text, absl::ascii_isascii)) return absl::AsciiStrToLower(text);
  UErrorCode error = U_ZERO_ERROR;
  std::string folded;
  return icu::Normalizer2::getNFCInstance(error)
      ->normalize(icu::UnicodeString::fromUTF8(text).foldCase(), error)
      .toUTF8String(folded);
}

std::string WithoutPunctuation(std::string_view text) {
  // The mark keeps "-1" and "1.5" apart from the words "1" and "15".
  if (double value = 0; absl::SimpleAtod(text, &value) && std::isfinite(value))
    return absl::StrFormat("#%.17g", value);
  const icu::UnicodeString folded = icu::UnicodeString::fromUTF8(CaseFolded(text));
  icu::UnicodeString bare;
  for (int32_t i = 0; i < folded.length(); i = folded.moveIndex32(i, 1)) {
    const UChar32 c = folded.char32At(i);
    if (u_ispunct(c) == 0 && u_isUWhiteSpace(c) == 0) bare.append(c);
  }
  std::string key;
  // Signs such as "-" and "?" are nothing but punctuation.
  return (bare.isEmpty() != 0 ? folded : bare).toUTF8String(key);
}

std::optional<std::pair<std::string, std::string>> FindLookalikes(
    std::span<const std::string> words, const std::function<std::string(std::string_view)>& key) {
  std::map<std::string, const std::string*> seen;
  for (const std::string& word : words) {
    const std::string& first = *seen.emplace(key(word), &word).first->second;
    if (first != word) return std::pair(first, word);
  }
  return std::nullopt;
}

std::string AskAboutCase(const std::string& column, std::span<const std::string> categories,
                         const std::map<std::string, std::string>& replace) {
  const auto alike = FindLookalikes(categories, CaseFolded);
  if (!alike) return "";
  std::map<std::string, std::string> joined = replace;
  std::map<std::string, std::string> firsts;
  for (const std::string& category : categories) {
    const std::string& first = firsts.emplace(CaseFolded(category), category).first->second;
    if (first != category && joined.size() <= kValuesOffered) joined[category] = first;
  }
  return absl::StrCat(
      "the column ", Quoted(column), " has ", Quoted(alike->first), " and ", Quoted(alike->second),
      ", which differ only in letter case. ",
      OfferReadings("data.csv", {{"if they are one", "replace", {{column, joined}}},
                                 {"if they differ", "categories", {{column, Json::array()}}}}));
}

bool IsUnnamed(std::string_view name) {
  return name.empty() || absl::StartsWithIgnoreCase(name, kUnnamed);
}

RowNumberName NamesRowNumber(std::string_view name) {
  name = absl::StripAsciiWhitespace(name);
  if (IsUnnamed(name) || std::ranges::count(kRowNumberNames, WithoutPunctuation(name)) > 0)
    return RowNumberName::kYes;
  for (const std::string_view ending : {"id", "index"}) {
    if (!absl::EndsWithIgnoreCase(name, ending)) continue;
    const size_t start = name.size() - ending.size();
    const bool is_word = start == 0 || !absl::ascii_isalpha(name[start - 1]) ||
                         (absl::ascii_isupper(name[start]) && absl::ascii_islower(name[start - 1]));
    return is_word ? RowNumberName::kYes : RowNumberName::kDoubtful;
  }
  return RowNumberName::kNo;
}

}  // namespace regatta
