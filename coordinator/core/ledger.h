// Turns a finished stage into what is stored of it, and stored rounds into a job's status.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/job/evaluation.h"
#include "coordinator/core/stage.h"

namespace regatta {

// Round 0.
Commit CommitOfInitialization(const v1::JobSpec& spec, const v1::DataSummary& data,
                              const Stage& stage);

// The round after `base`, which took `elapsed` and ends `since_checkpoint` after the last
// checkpoint.
Commit CommitOfTraining(const v1::JobSpec& spec, const Progress& base, const Stage& stage,
                        const Crew& crew, absl::Duration elapsed, absl::Duration since_checkpoint);

// What to tell the user of a round of `seconds` in which workers of these speeds idled so much.
std::string Advise(const v1::JobSpec& spec, std::vector<double> speeds, double seconds,
                   double idle_share);

EvaluationSums SumEvaluation(const v1::JobSpec& spec, const std::vector<Outcome>& evaluated);
Progress WithEvaluation(const v1::JobSpec& spec, Progress progress, const EvaluationSums& sums);

// Sets the figures of `status` that commit and roll back with a round.
void DescribeProgress(const v1::JobSpec& spec, const Progress& progress, v1::JobStatus& status);

// For the job's events.
std::string DescribeCommit(const Commit& commit);

}  // namespace regatta
