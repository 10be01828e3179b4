// The files of results that `run`, `download` and `launch` write.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/base/file.h"
#include "common/results/model_files.h"
#include "regatta/v1/coordinator.pb.h"

namespace regatta {

inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kSummaryFile = "summary.json";
inline constexpr const char* kJobFile = "job.json";
inline constexpr const char* kPreprocessFile = "preprocess.json";

// An event file's name is this prefix, a number and this suffix. TensorBoard reads such files in
// the order of their names.
inline constexpr std::string_view kEventFilePrefix = "events.out.tfevents.";
inline constexpr std::string_view kEventFileSuffix = ".regatta";
// The folder within the results that has the best round's results, if that round is not the last.
inline constexpr const char* kBestFolder = "best";
// What a script wrote for the results.
inline constexpr const char* kOutputFolder = "out";
// Under `run`: a folder for each worker that has kept private tensors or a script's files back.
inline constexpr const char* kPrivateFolder = "private";

// The files that the job's results may have, relative to the results folder.
std::vector<Path> ResultNames(const v1::JobSpec& job);

// The event files that `coordinator tensorboard` has written in `folder`.
std::vector<Path> EventFilesIn(const Path& folder);

// Writes summary.json into `folder`.
absl::Status WriteSummary(const v1::JobStatus& status, const Path& folder);

// `folder` holds the model file and the metrics. This adds the other files.
absl::Status CompleteResults(const v1::DownloadHeader& header, const Attachments& attachments,
                             const Path& folder);

// The last lines of a run: its score, and where the model is.
std::string DescribeResults(const v1::JobSpec& job, const v1::JobStatus& status,
                            const Path& folder);

}  // namespace regatta
