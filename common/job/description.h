// A job's description of its data, as its results and `validate` show it.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/json/document.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// What preprocess.json says.
struct Description {
  v1::DataSummary data;
  v1::Data::Normalize normalize;
  // The training data's path, as the job spelt it. Empty if the data has none.
  std::string path;
  // The job's fields of these names.
  std::map<std::string, std::string> label_map;
  uint32_t resize = 0;
};

// The text of preprocess.json. Empty for an external model, whose workers bring their own data.
std::string PrintDescription(const v1::JobSpec& job, const v1::DataSummary& data);
// Parses a preprocess.json that this or any earlier release wrote.
absl::StatusOr<Description> ParseDescription(std::string_view bytes);
// The description for people to read, on several lines.
std::string ExplainDescription(const v1::JobSpec& job, const v1::DataSummary& data);

// {"mean": [...], "std": [...]}, with their defaults.
Json ScalingOf(const v1::Data::Normalize& normalize);
// The `path` of the job's source.
std::string TrainingPathOf(const v1::JobSpec& job);
// The error for a summary of more than kMaxSummaryBytes.
absl::Status TooMuchToDescribe(const v1::DataSummary& data);

}  // namespace regatta
