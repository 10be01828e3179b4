#include "common/base/log.h"

#include <array>
#include <atomic>
#include <cstdio>

#include "absl/time/clock.h"
#include "common/base/text.h"

namespace regatta {
namespace {

std::atomic<Severity> threshold = Severity::kInfo;

}  // namespace

void SetLogThreshold(Severity least) { threshold = least; }

void WriteLog(Severity severity, std::string_view text) {
  if (severity < threshold) return;
  constexpr std::array<const char*, 3> kNames = {" INFO ", " WARNING ", " ERROR "};
  const std::string line =
      absl::StrCat(absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone()),
                   kNames[static_cast<size_t>(severity)], Printable(text, 4000), "\n");
  std::fputs(line.c_str(), stderr);
}

}  // namespace regatta
