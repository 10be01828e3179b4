// A daemon's log: one timestamped line on stderr per call, with the text made printable.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace regatta {

enum class Severity { kInfo, kWarning, kError };

// What a line is about, as far as that is known.
struct LogFields {
  std::string job = {};
  std::string worker = {};
  std::optional<uint64_t> round = {};
};

// Drops lines below `least` from now on.
void SetLogThreshold(Severity least);
void SetLogJson(bool json);
bool LogsJson();
// Sets the fields for log lines that are written without their own.
void SetLogFields(LogFields fields);

void WriteLog(Severity severity, std::string_view text, const LogFields& fields);
void WriteLog(Severity severity, std::string_view text);

template <typename... Parts>
void LogInfo(const Parts&... parts) {
  WriteLog(Severity::kInfo, absl::StrCat(parts...));
}

template <typename... Parts>
void LogWarning(const Parts&... parts) {
  WriteLog(Severity::kWarning, absl::StrCat(parts...));
}

}  // namespace regatta
