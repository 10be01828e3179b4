// The folder of results that `run`, `download` and `launch` write.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "common/base/file.h"
#include "common/results/model_files.h"
#include "regatta/v1/coordinator.pb.h"

namespace regatta {

inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kSummaryFile = "summary.json";
inline constexpr const char* kJobFile = "job.json";
inline constexpr const char* kPreprocessFile = "preprocess.json";

// InvalidArgument if writing results into `folder` would replace a file that is not an earlier
// result, such as the user's own job.json, or the job's `init_from`. Without the job, it checks the
// files that all jobs have.
absl::Status CheckResultsFolder(const Path& folder, const v1::JobSpec& job = {},
                                const Path& init_from = {});

bool HasModel(const Path& folder);

// `staging` holds the model file and the metrics. This adds the other files, and only then moves
// them all into `folder`.
absl::Status PublishResults(const v1::DownloadHeader& header, const Path& staging,
                            const Path& folder);

// For a job that has not succeeded. An earlier run's summary stays with its model.
absl::Status WriteSummaryAlone(const v1::JobStatus& status, const Path& folder);

// The last lines of a run: its score, and where the model is.
std::string DescribeResults(const v1::JobSpec& job, const v1::JobStatus& status,
                            const Path& folder);

}  // namespace regatta
