// What a job does next through the hub, worked out from its plan and its last stored round.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "coordinator/core/masked_group.h"
#include "coordinator/core/task_group.h"

namespace regatta {

// Combines the members' descriptions of their data into one. Every member must be ready.
// FailedPrecondition names a worker whose data does not fit, or says that there is nothing to train
// on.
absl::StatusOr<v1::DataSummary> AgreeOnData(const internal::JobRecord& job, const Roster& roster);

// The value of the round counter after the next commit. A `single` job that counts in steps
// commits once per epoch, and wherever `logging` or an `every_rounds` above 1 asks for it.
uint64_t NextRound(const Plan& plan, const Progress& progress);

std::unique_ptr<TaskGroup> InitializationTasks();
// The tasks of the next round. At least one member must be ready.
std::unique_ptr<TaskGroup> TrainingTasks(const Plan& plan, const Progress& progress,
                                         uint64_t generation, const Roster& roster);
// Pooled test data is split by the members' speeds. At least one member must be ready.
std::unique_ptr<TaskGroup> EvaluationTasks(const Plan& plan, const Progress& progress,
                                           const Roster& roster);

// Under secure aggregation, the first two take the place of TrainingTasks and EvaluationTasks.
// MaskedStatistics sums the statistics of the sites' data.
std::unique_ptr<MaskedGroup> MaskedTraining(const Plan& plan, const std::string& job_id,
                                            const Progress& progress);
std::unique_ptr<MaskedGroup> MaskedEvaluation(const Plan& plan, const std::string& job_id,
                                              const Progress& progress);
std::unique_ptr<MaskedGroup> MaskedStatistics(const Plan& plan, const std::string& job_id);

}  // namespace regatta
