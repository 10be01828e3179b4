// What a job declares of its data, and how its user is asked where there are two ways to read it.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/json/document.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// These two are empty for a source that has no such field.
std::vector<std::string> DeclaredClasses(const v1::JobSpec& job);
std::map<std::string, std::string> LabelMapOf(const v1::JobSpec& job);
// "data.csv".
std::string SourceName(const v1::JobSpec& job);

// One way to read the data, and the setting of the data source that chooses it.
struct Reading {
  // "if they are one class".
  std::string condition;
  std::string field;
  Json value;
};

// When readings are offered, a list or object with more values than this is cut short with "...".
inline constexpr size_t kValuesOffered = 40;

// `In data.csv, write "classes": ["a", "A"] if they differ, or "label_map": ... if not.`
std::string OfferReadings(std::string_view source, const std::vector<Reading>& readings);
// `"a", "b" and 3 more`.
std::string ListSome(const std::vector<std::string>& names);

// In lower case, with accents composed.
std::string CaseFolded(std::string_view text);
// Like CaseFolded, and without punctuation and spaces. Numbers of equal value give the same text.
std::string WithoutPunctuation(std::string_view text);
// The first two different words that have the same key.
std::optional<std::pair<std::string, std::string>> FindLookalikes(
    std::span<const std::string> words, const std::function<std::string(std::string_view)>& key);

// What to tell a user if some of a column's categories differ only in letter case. Empty if none
// do. `replace` is what the job replaces in that column so far.
std::string AskAboutCase(const std::string& column, std::span<const std::string> categories,
                         const std::map<std::string, std::string>& replace);

// A column without a name gets this one, followed by its place from 0, as in pandas.
inline constexpr std::string_view kUnnamed = "unnamed: ";
// Whether a column has no name in its file, or only one that starts with kUnnamed.
bool IsUnnamed(std::string_view name);
// Whether a column's name suggests that it numbers the rows: it is unnamed, or has a name such as
// "PassengerId" or "Row No". If only its last letters suggest so, as in "paid", that is doubtful.
enum class RowNumberName { kNo, kDoubtful, kYes };
RowNumberName NamesRowNumber(std::string_view name);

}  // namespace regatta
