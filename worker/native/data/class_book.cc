#include "worker/native/data/class_book.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "worker/native/data/cells.h"
#include "worker/native/text/withheld.h"

namespace regatta {

ClassBook::ClassBook(const v1::JobSpec& spec, const DataContext& context)
    : source_(SourceName(spec)),
      table_(spec.data().has_csv()),
      format0_(context.format0 != nullptr),
      has_floor_(context.min_rows > 0),
      declared_(!DeclaredClasses(spec).empty()) {
  for (const std::string& name : DeclaredClasses(spec)) {
    const int32_t number = classes_.Add(format0_ ? Format0Key(name) : Literal(name));
    first_spellings_.emplace(number, format0_ ? std::string(Trimmed(name)) : Literal(name));
  }
  for (const auto& [label, name] : LabelMapOf(spec)) {
    if (std::cmp_equal(mapped_.Add(Literal(label)), targets_.size()))
      targets_.push_back(Literal(name));
  }
  met_.resize(targets_.size());
}

absl::Status ClassBook::Refuse(std::string_view label, std::string_view problem,
                               std::vector<Reading> readings) const {
  for (Reading& reading : readings) {
    for (size_t i = 0;
         reading.field == "label_map" && i < std::min(targets_.size(), kValuesOffered); ++i)
      reading.value.emplace(mapped_.words()[i], targets_[i]);
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "the label ", FromData(Quoted(label)), " ", problem, " ",
      DataIsWithheld()
          ? absl::StrCat("Say what it means in ", source_, ".label_map or ", source_, ".classes.")
          : OfferReadings(source_, readings)));
}

// Refuses a label that the job does not mention, if its meaning is in doubt.
absl::Status ClassBook::CheckMeaning(const std::string& label, const std::string& key) {
  const auto [entry, first] = spellings_.emplace(key, label);
  if (const std::string& other = entry->second; other != label) {
    return Refuse(label, "is also written " + FromData(Quoted(other)) + ".",
                  {{"if they are one", "label_map", {{label, key}, {other, key}}},
                   {"with the others if they differ", "classes", Json::array({other, label})}});
  }
  if (!first || !table_) return absl::OkStatus();
  if (IsMissing(label)) {
    return Refuse(label, "may be a class, or may mean that there is none.",
                  {{"to leave its rows out", "label_map", {{label, ""}}},
                   {"if it is a class", "label_map", {{label, label}}}});
  }
  std::optional<double> real = ParseNumber(label, '.');
  if (!real) real = ParseNumber(label, ',');
  if (!real || *real == std::floor(*real)) return absl::OkStatus();
  return Refuse(label, R"(is no whole number. To predict a number set "loss" to "mse".)",
                {{"with the others if they are classes", "classes", Json::array({label})}});
}

absl::StatusOr<std::optional<int32_t>> ClassBook::AddUnderFormat0(std::string_view stored) {
  const std::string key = table_ ? Format0Key(stored) : std::string(stored);
  const std::optional<int32_t> known = classes_.Find(key);
  if (table_ && !known && IsFormat0Missing(stored)) return std::nullopt;
  if (declared_ && !known) return Refuse(stored, "is not among the job's classes.", {});
  const int32_t number = classes_.Add(key);
  first_spellings_.emplace(number, table_ ? Trimmed(stored) : stored);
  return number;
}

absl::StatusOr<std::optional<int32_t>> ClassBook::Add(std::string_view stored) {
  if (format0_) return AddUnderFormat0(stored);
  std::string label = Literal(stored);
  const std::optional<int32_t> entry = mapped_.Find(label);
  if (entry) {
    met_[*entry] = true;
    label = targets_[*entry];
  }
  if (label.empty()) return std::nullopt;
  if (declared_) {
    if (const std::optional<int32_t> number = classes_.Find(label)) return number;
    std::vector<std::string> all = classes_.words();
    all.push_back(label);
    return Refuse(label, "is not in " + source_ + ".classes.",
                  {{"to leave it out (or put the class that is meant in the quotes)",
                    "label_map",
                    {{label, ""}}},
                   {"if it is a class", "classes", all}});
  }
  const std::string key = entry ? label : WithoutZeroDecimals(label);
  if (!entry) RETURN_IF_ERROR(CheckMeaning(label, key));
  const int32_t number = classes_.Add(key);
  if (classes_.size() <= kMaxClasses) return number;
  return absl::InvalidArgumentError(
      absl::StrCat("there are more than ", kMaxClasses,
                   R"( different labels. To predict a number set "loss" to "mse".)"));
}

void ClassBook::Finish(v1::DataSummary& found) const {
  for (int32_t number = 0; const std::string& key : classes_.words()) {
    v1::ClassName& name = *found.add_class_names();
    name.set_key(key);
    const auto spelling = first_spellings_.find(number++);
    name.set_spelling(spelling == first_spellings_.end() ? key : spelling->second);
  }
  found.set_classes(classes_.size());
  // A site with a floor on rows does not tell whether one of its rows has a given label.
  for (size_t i = 0; !has_floor_ && i < met_.size(); ++i) {
    if (!met_[i])
      found.add_unmatched(absl::StrCat(source_, ".label_map: ", Quoted(mapped_.words()[i])));
  }
}

void NoteUnlabelled(size_t count, std::string_view where, v1::DataSummary& found) {
  if (count == 0) return;
  found.add_notes(absl::StrCat("left out of the ", where, " data, for having no label: ",
                               DataIsWithheld() ? "some rows" : Counted(count, "row")));
}

}  // namespace regatta
