#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>

#include "absl/status/status.h"
#include "worker/native/text/text_file.h"

namespace regatta {

// Takes a JSON object, and the line on which it begins.
using JsonRecordHandler = std::function<absl::Status(const nlohmann::json& record, uint64_t line)>;

// Reads JSON objects that follow each other, as in JSON Lines, or that make up one array. Only one
// of them is in memory at a time. Anything else is InvalidArgument, naming the line.
absl::Status ReadJsonRecords(TextFile file, const JsonRecordHandler& handle);

}  // namespace regatta
