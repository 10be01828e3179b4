#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "google/protobuf/message.h"

namespace regatta {

// An interval of allowed values.
struct Bounds {
  double low = 0;
  double high = std::numeric_limits<double>::infinity();
  bool exclude_low = false;
  bool exclude_high = false;
};

inline constexpr Bounds kFinite{.low = -std::numeric_limits<double>::infinity()};
inline constexpr Bounds kNotNegative{};
inline constexpr Bounds kPositive{.exclude_low = true};
inline constexpr Bounds kBelowOne{.high = 1, .exclude_high = true};
inline constexpr Bounds kCount{.low = 1, .high = 1e9};
inline constexpr Bounds kSize{.low = 1, .high = 1 << 20};

inline constexpr size_t kMaxPathBytes = 4096;

// One message of a job, being given its defaults and checked. Fields are named as in the job file,
// so each rule is one line and its error has the right path. Only the first error is kept.
class Section {
 public:
  Section(google::protobuf::Message& message, absl::Status& error)
      : message_(message), error_(error) {}

  // The message in field `name`, created if it is absent.
  Section Enter(std::string_view name) const;
  bool Has(std::string_view name) const;

  // The name of the field that is set in the message's one `oneof`. If there is none, `fallback`
  // is entered; without a fallback that is an error, and the result is empty.
  std::string Choose(std::string_view fallback = "") const;

  // Checks a number, or each one of a list, if present.
  void Check(std::string_view name, Bounds bounds) const;
  // Like Check, after setting an absent number to `fallback`. Gives the value.
  double Number(std::string_view name, double fallback, Bounds bounds) const;
  void Numbers(std::string_view name, const std::vector<double>& fallback, Bounds bounds) const;
  bool Flag(std::string_view name, bool fallback) const;
  void Default(std::string_view name, const std::string& text) const;
  // Checks that a text field is one of `choices`. The first choice is the default.
  void Word(std::string_view name, const std::vector<std::string>& choices) const;
  void Duration(std::string_view name, absl::Duration fallback, absl::Duration least) const;
  // Checks a user's text, from field `name`, of at most `limit` bytes.
  void Text(std::string_view name, const std::string& text, size_t limit) const;

  // Records `problem` against field `name`, or against the section if that is empty, unless `ok`.
  void Require(bool ok, std::string_view name, std::string_view problem) const;
  // Records `problem` against each of the fields that is set.
  void Forbid(std::initializer_list<std::string_view> names, std::string_view problem) const;
  // The names of the fields that are set.
  std::vector<std::string> Given() const;
  // Looks for fields that a newer client sent, here and below.
  void RejectUnknownFields() const;

 private:
  const google::protobuf::FieldDescriptor* Field(std::string_view name) const;
  std::vector<double> Values(std::string_view name) const;
  void Store(std::string_view name, double value) const;

  google::protobuf::Message& message_;
  absl::Status& error_;
  std::string path_;
};

}  // namespace regatta
