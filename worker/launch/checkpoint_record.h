// The file round-N.record beside each of a launch's checkpoints. It says which job, data and
// starting weights the checkpoint is of, and any rank may read it at any time. Every release reads
// a record's format first, and leaves a folder alone that is newer than itself.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "regatta/internal/launch.pb.h"
#include "storage/progress.h"

namespace regatta {

using internal::LaunchRecord;

inline constexpr uint32_t kLaunchFormat = 2;
inline constexpr std::string_view kRecordExtension = "record";
// The one job in a launch's catalog.
inline constexpr const char* kLaunchJobId = "launch";

inline uint64_t RoundOf(const LaunchRecord& record) { return record.tracker().progress().round(); }

// Reads a record of any format. DataLoss if it is damaged or missing.
absl::StatusOr<LaunchRecord> ReadLaunchRecord(const Path& folder, uint64_t round);
// All the records that can be read, newest first.
std::vector<LaunchRecord> ReadLaunchRecords(const Path& folder);
// Writes only the record's job, data, init_crc, script digest, round and samples. The rest belongs
// in the catalog.
absl::Status WriteLaunchRecord(const Path& folder, const LaunchRecord& record);

// What the catalog holds of a checkpoint.
Progress ProgressOf(const LaunchRecord& record);
// The reverse of ProgressOf: `record` with a tracker and a digest that are rebuilt from `stored`.
LaunchRecord WithProgress(LaunchRecord record, const Progress& stored);

}  // namespace regatta
