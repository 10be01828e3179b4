// How workers whose tables or class names differ come to one encoding.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// Of the model's inputs, and of its outputs.
inline constexpr size_t kMaxInputs = 1 << 20;
inline constexpr size_t kMaxClasses = 1 << 16;

// Sets the table and the class names of `agreed` from those of the named sites, with the shape and
// the class count that follow. FailedPrecondition says which sites cannot be reconciled.
absl::Status CombineEncodings(const v1::JobSpec& job,
                              const std::vector<std::pair<std::string, v1::DataSummary>>& sites,
                              v1::DataSummary& agreed);

// FailedPrecondition unless a worker's data can be given the agreed encoding.
absl::Status CheckEncoding(const v1::DataSummary& agreed, const v1::DataSummary& own);

// What a column's numbers are divided by.
double SpreadOf(const v1::Column& column);

// The width of a built-in model's last layer.
uint32_t OutputsOf(const v1::JobSpec& job, const v1::DataSummary& data);

}  // namespace regatta
