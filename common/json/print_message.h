#pragma once

#include <string>

#include "google/protobuf/message.h"
#include "nlohmann/json_fwd.hpp"

namespace regatta {

enum class JsonStyle {
  // Only the fields that are set, indented: a job file.
  kSettings,
  // Every field, with null for an absent message, indented: a report.
  kReport,
  // Like kReport, on one line.
  kReportLine,
};

// JSON in snake case, with unquoted numbers, null for a non-finite one, and JOB_STATE_QUEUED as
// "queued". Protobuf's own printer quotes 64-bit numbers and writes "NaN".
std::string PrintMessage(const google::protobuf::Message& message, JsonStyle style);
// Like PrintMessage, but gives a JSON document and not its text.
nlohmann::ordered_json JsonOf(const google::protobuf::Message& message, JsonStyle style);

}  // namespace regatta
