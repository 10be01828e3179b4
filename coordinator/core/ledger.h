// Turns a finished task group into what is stored of it, and stored rounds into a job's status.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/job/evaluation.h"
#include "coordinator/core/task_group.h"

namespace regatta {

// Round 0.
Commit CommitOfInitialization(const Plan& plan, const v1::DataSummary& data,
                              const TaskGroup& group);

// The round after `base`, which took `elapsed` and ends `since_checkpoint` after the last
// checkpoint. Under secure aggregation, `total` has the figures that the sites' results lack.
Commit CommitOfTraining(const Plan& plan, const Progress& base, const TaskGroup& group,
                        const Roster& roster, absl::Duration elapsed,
                        absl::Duration since_checkpoint, const v1::TaskResult* total = nullptr);

// What to tell the user of a round of `seconds` in which workers of these speeds idled so much.
std::string Advise(const Plan& plan, std::vector<double> speeds, double seconds, double idle_share);

// A stored round that turns out to be the job's last.
Progress AsLastRound(const Plan& plan, Progress progress);

EvaluationSums SumEvaluation(const Plan& plan, const std::vector<Outcome>& evaluated);
Progress WithEvaluation(const Plan& plan, Progress progress, const EvaluationSums& sums);

// Sets the figures of `status` that commit and roll back with a round.
void DescribeProgress(const Plan& plan, const Progress& progress, v1::JobStatus& status);

// For the job's events.
std::string DescribeCommit(const Plan& plan, const Commit& commit);

}  // namespace regatta
