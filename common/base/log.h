// A daemon's log: one timestamped line on stderr per call, with the text made printable.
#pragma once

#include <string_view>

#include "absl/strings/str_cat.h"

namespace regatta {

enum class Severity { kInfo, kWarning, kError };

// Drops lines below `least` from now on.
void SetLogThreshold(Severity least);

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
