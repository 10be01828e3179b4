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

// One way to read the data, and the field of its source that chooses it.
struct Reading {
  // "if they are one class".
  std::string condition;
  std::string field;
  Json value;
};

// A longer list or object is cut short with "...".
inline constexpr size_t kValuesOffered = 40;

// `In data.csv, write "classes": ["a", "A"] if they differ, or "label_map": ... if not.`
std::string OfferReadings(std::string_view source, const std::vector<Reading>& readings);
// `"a", "b" and 3 more`.
std::string ListSome(const std::vector<std::string>& names);

// In lower case, with accents composed.
std::string CaseFolded(std::string_view text);
// The same without punctuation and spaces. Numbers of equal value give the same.
std::string WithoutPunctuation(std::string_view text);
// The first two different words that have the same key.
std::optional<std::pair<std::string, std::string>> FindLookalikes(
    std::span<const std::string> words, const std::function<std::string(std::string_view)>& key);

// What to tell a user if a column's categories differ only in letter case. `replace` is what the
// job has for it so far. Empty if none do.
std::string AskAboutCase(const std::string& column, std::span<const std::string> categories,
                         const std::map<std::string, std::string>& replace);

// It begins the name of a column without one, and is followed by its place from 0, as in pandas.
inline constexpr std::string_view kUnnamed = "unnamed: ";
// Whether a column has no name in its file, or only that one.
bool IsUnnamed(std::string_view name);
// That, or a name such as "PassengerId" or "Row No". Where only its last letters suggest it, as in
// "paid", that is doubtful.
enum class RowNumberName { kNo, kDoubtful, kYes };
RowNumberName NamesRowNumber(std::string_view name);

}  // namespace regatta
