// Turns a finished task group into what is stored of it, and stored rounds into a job's status.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/job/evaluation.h"
#include "coordinator/core/task_group.h"

namespace regatta {

// The commit of round 0, which holds the starting weights.
Commit CommitOfInitialization(const Plan& plan, const v1::DataSummary& data,
                              const TaskGroup& group);

// The commit of the round after `base`, which took `elapsed` and ends `since_checkpoint` after the
// last checkpoint. Under secure aggregation, `total` has the figures that the sites' results lack.
Commit CommitOfTraining(const Plan& plan, const Progress& base, const TaskGroup& group,
                        const Roster& roster, absl::Duration elapsed,
                        absl::Duration since_checkpoint, const v1::TaskResult* total = nullptr);

// Advice for the user after a round of `seconds`, in which workers of these `speeds` idled for
// `idle_share` of their time. Empty if there is none.
std::string Advise(const Plan& plan, std::vector<double> speeds, double seconds, double idle_share);

// Marks a stored round as the job's last, for a job that ends earlier than planned.
Progress AsLastRound(const Plan& plan, Progress progress);

EvaluationSums SumEvaluation(const Plan& plan, const std::vector<Outcome>& evaluated);
Progress WithEvaluation(const Plan& plan, Progress progress, const EvaluationSums& sums);

// Sets the figures of `status` that commit and roll back with a round.
void DescribeProgress(const Plan& plan, const Progress& progress, v1::JobStatus& status);

// Describes the commit in a line, for the job's log.
std::string DescribeCommit(const Plan& plan, const Commit& commit);

}  // namespace regatta
