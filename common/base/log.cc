#include "common/base/log.h"

#include <nlohmann/json.hpp>

#include <array>
#include <atomic>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/base/detached_stderr.h"
#include "common/base/sync.h"
#include "common/base/text.h"

namespace regatta {
namespace {

std::atomic<Severity> threshold = Severity::kInfo;
std::atomic<bool> as_json = false;
Mutex fields_mutex;
LogFields usual_fields ABSL_GUARDED_BY(fields_mutex);

}  // namespace

void SetLogThreshold(Severity least) { threshold = least; }
void SetLogJson(bool json) { as_json = json; }
bool LogsJson() { return as_json; }

void SetLogFields(LogFields fields) {
  const Lock lock(fields_mutex);
  usual_fields = std::move(fields);
}

void WriteLog(Severity severity, std::string_view text, const LogFields& fields) {
  if (severity < threshold) return;
  constexpr std::array<const char*, 3> kNames = {"info", "warning", "error"};
  const std::string level = kNames[static_cast<size_t>(severity)];
  const std::string time =
      absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone());
  const std::string message = Printable(text, 4000);
  nlohmann::ordered_json record = {{"time", time}, {"level", level}, {"message", message}};
  std::vector<std::string> pairs;
  const auto add = [&](const char* name, const auto& value) {
    record[name] = value;
    pairs.push_back(absl::StrCat(name, "=", value));
  };
  if (!fields.job.empty()) add("job", Printable(fields.job));
  if (!fields.worker.empty()) add("worker", Printable(fields.worker));
  if (fields.round) add("round", *fields.round);
  const std::string about = pairs.empty() ? "" : "[" + absl::StrJoin(pairs, " ") + "] ";
  const std::string line =
      as_json ? record.dump()
              : absl::StrCat(time, " ", absl::AsciiStrToUpper(level), " ", about, message);
  WriteToStderr(line + "\n");
}

void WriteLog(Severity severity, std::string_view text) {
  const LogFields fields = [] {
    const Lock lock(fields_mutex);
    return usual_fields;
  }();
  WriteLog(severity, text, fields);
}

}  // namespace regatta
