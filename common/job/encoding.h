// What follows from a job's description of its data.
#pragma once

#include <cmath>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "regatta/v1/hub.pb.h"

namespace regatta {

// The limits on a model's inputs and on its outputs.
inline constexpr size_t kMaxInputs = 1 << 20;
inline constexpr size_t kMaxClasses = 1 << 16;
// The size limit of a DataSummary, which is sent with every task.
inline constexpr size_t kMaxSummaryBytes = 8 << 20;
// DataSummary's `format` for a new job.
inline constexpr uint32_t kDataFormat = 2;

// The summaries of some workers' own data, each with the worker's name.
using Sites = std::vector<std::pair<std::string, v1::DataSummary>>;

// What a column's numbers are divided by.
inline double SpreadOf(const v1::Column& column) {
  return column.variance() > 0 ? std::sqrt(column.variance()) : 1;
}
// What stored arrays and images are divided by.
inline double DivisorOf(const v1::DataSummary& data) {
  return data.divide_by() > 0 ? data.divide_by() : data.pixels() ? 255 : 1;
}
// Whether numbers with these two units, such as "%", "$" or none, mean the same. A spreadsheet may
// drop a currency's sign, but without the percent sign it writes 45% as 0.45.
inline bool UnitsFit(std::string_view a, std::string_view b) {
  return a == b || (a != "%" && b != "%" && (a.empty() || b.empty()));
}
// The width of a built-in model's last layer.
inline uint32_t OutputsOf(const v1::JobSpec& job, const v1::DataSummary& data) {
  if (data.targets() > 0) return data.targets();
  return job.loss() == "bce" && data.classes() == 2 ? 1 : data.classes();
}

}  // namespace regatta
