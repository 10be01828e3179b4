#include "common/job/section.h"

#include <algorithm>
#include <cmath>

#include "absl/log/absl_check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/unknown_field_set.h"

namespace regatta {
namespace {

using google::protobuf::FieldDescriptor;

constexpr absl::Duration kLongestDuration = absl::Hours(24 * 365);

std::string Join(std::string_view path, std::string_view name) {
  return absl::StrCat(path, path.empty() || name.empty() ? "" : ".", name);
}

bool Contains(const Bounds& bounds, double value) {
  return std::isfinite(value) && (bounds.exclude_low ? value > bounds.low : value >= bounds.low) &&
         (bounds.exclude_high ? value < bounds.high : value <= bounds.high);
}

std::string DescribeBounds(const Bounds& bounds) {
  if (std::isinf(bounds.low)) return "finite";
  std::string text =
      absl::StrFormat("%s %.10g", bounds.exclude_low ? "above" : "at least", bounds.low);
  if (!std::isinf(bounds.high)) {
    absl::StrAppendFormat(&text, " and %s %.10g", bounds.exclude_high ? "below" : "at most",
                          bounds.high);
  }
  return text;
}

}  // namespace

const FieldDescriptor* Section::Field(std::string_view name) const {
  const FieldDescriptor* field = message_.GetDescriptor()->FindFieldByName(name);
  ABSL_CHECK(field != nullptr) << Join(path_, name);
  return field;
}

Section Section::Enter(std::string_view name) const {
  Section inner(*message_.GetReflection()->MutableMessage(&message_, Field(name)), error_);
  inner.path_ = Join(path_, name);
  return inner;
}

bool Section::Has(std::string_view name) const {
  const FieldDescriptor* field = Field(name);
  return field->is_repeated() ? message_.GetReflection()->FieldSize(message_, field) > 0
                              : message_.GetReflection()->HasField(message_, field);
}

std::string Section::Choose(std::string_view fallback) const {
  const auto* choice = message_.GetDescriptor()->real_oneof_decl(0);
  if (const auto* chosen = message_.GetReflection()->GetOneofFieldDescriptor(message_, choice)) {
    return std::string(chosen->name());
  }
  if (fallback.empty()) {
    std::vector<std::string_view> names;
    names.reserve(choice->field_count());
    for (int i = 0; i < choice->field_count(); ++i) names.push_back(choice->field(i)->name());
    Require(false, "", absl::StrCat("needs one of ", absl::StrJoin(names, ", "), "."));
  } else {
    Enter(fallback);
  }
  return std::string(fallback);
}

std::vector<double> Section::Values(std::string_view name) const {
  const FieldDescriptor* field = Field(name);
  const auto& access = *message_.GetReflection();
  const bool real = field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE;
  if (!Has(name)) return {};
  if (!field->is_repeated()) {
    return {real ? access.GetDouble(message_, field) : access.GetUInt32(message_, field)};
  }
  std::vector<double> values(access.FieldSize(message_, field));
  for (int i = 0; double& value : values) {
    value = real ? access.GetRepeatedDouble(message_, field, i)
                 : access.GetRepeatedUInt32(message_, field, i);
    ++i;
  }
  return values;
}

void Section::Store(std::string_view name, double value) const {
  const FieldDescriptor* field = Field(name);
  const auto& access = *message_.GetReflection();
  const bool real = field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE;
  if (real && field->is_repeated()) {
    access.AddDouble(&message_, field, value);
  } else if (real) {
    access.SetDouble(&message_, field, value);
  } else if (field->is_repeated()) {
    access.AddUInt32(&message_, field, static_cast<uint32_t>(value));
  } else {
    access.SetUInt32(&message_, field, static_cast<uint32_t>(value));
  }
}

void Section::Check(std::string_view name, Bounds bounds) const {
  for (const double value : Values(name)) {
    if (Contains(bounds, value)) continue;
    Require(false, name,
            absl::StrFormat("must be %s, but is %.10g.", DescribeBounds(bounds), value));
  }
}

double Section::Number(std::string_view name, double fallback, Bounds bounds) const {
  Numbers(name, {fallback}, bounds);
  return Values(name)[0];
}

void Section::Numbers(std::string_view name, const std::vector<double>& fallback,
                      Bounds bounds) const {
  if (!Has(name)) {
    for (const double value : fallback) Store(name, value);
  }
  Check(name, bounds);
}

bool Section::Flag(std::string_view name, bool fallback) const {
  if (!Has(name)) message_.GetReflection()->SetBool(&message_, Field(name), fallback);
  return message_.GetReflection()->GetBool(message_, Field(name));
}

void Section::Default(std::string_view name, const std::string& text) const {
  if (!Has(name)) message_.GetReflection()->SetString(&message_, Field(name), text);
}

void Section::Word(std::string_view name, const std::vector<std::string>& choices) const {
  Default(name, choices[0]);
  const std::string word = message_.GetReflection()->GetString(message_, Field(name));
  Require(std::ranges::count(choices, word) > 0, name,
          absl::StrCat(Quoted(word), " is not known. ", SuggestChoice(word, choices)));
}

void Section::Duration(std::string_view name, absl::Duration fallback, absl::Duration least) const {
  const bool given = Has(name);
  auto& proto = google::protobuf::DynamicCastMessage<google::protobuf::Duration>(
      *message_.GetReflection()->MutableMessage(&message_, Field(name)));
  const absl::Duration value = given ? FromProto(proto) : fallback;
  proto = ToProto(value);
  Require(value >= least && value <= kLongestDuration, name,
          absl::StrCat("must be at least ", absl::FormatDuration(least),
                       " and at most a year, but is ", absl::FormatDuration(value), "."));
}

void Section::Text(std::string_view name, const std::string& text, size_t limit) const {
  Require(!text.empty(), name, "must not be missing or empty.");
  Require(text.size() <= limit, name, absl::StrCat("is longer than ", limit, " bytes."));
  Require(Printable(text, limit + 1) == text, name, "must not hold control characters.");
}

void Section::Require(bool ok, std::string_view name, std::string_view problem) const {
  if (ok) return;
  const std::string path = Join(path_, name);
  error_.Update(Prefixed(path.empty() ? "job" : path, absl::InvalidArgumentError(problem)));
}

void Section::Forbid(std::initializer_list<std::string_view> names,
                     std::string_view problem) const {
  for (const std::string_view name : names) Require(!Has(name), name, problem);
}

std::vector<std::string> Section::Given() const {
  std::vector<const FieldDescriptor*> fields;
  message_.GetReflection()->ListFields(message_, &fields);
  std::vector<std::string> names;
  names.reserve(fields.size());
  for (const FieldDescriptor* field : fields) names.emplace_back(field->name());
  return names;
}

void Section::RejectUnknownFields() const {
  const auto& access = *message_.GetReflection();
  if (const auto& unknown = access.GetUnknownFields(message_); !unknown.empty()) {
    Require(false, "",
            absl::StrCat("field number ", unknown.field(0).number(),
                         " is unknown here. Leave it out, or upgrade the coordinator."));
  }
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(message_, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() != nullptr && !field->is_repeated()) {
      Enter(field->name()).RejectUnknownFields();
    }
  }
}

}  // namespace regatta
