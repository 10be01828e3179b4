// What a job does next, worked out from its spec and its last stored round.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "coordinator/core/stage.h"

namespace regatta {

// What the members' data has in common. Every member is ready. FailedPrecondition names a worker
// whose data does not fit, or says that there is nothing to train on.
absl::StatusOr<v1::DataSummary> AgreeOnData(const internal::JobRecord& job, const Crew& crew);

// The value of the round counter after the next commit. A `single` job that counts in steps
// commits once per epoch, and wherever an `every_rounds` above 1 asks for it.
uint64_t NextRound(const v1::JobSpec& spec, const Progress& progress);

std::unique_ptr<Stage> PlanInitialization();
// At least one member is ready.
std::unique_ptr<Stage> PlanTraining(const v1::JobSpec& spec, const Progress& progress,
                                    uint64_t generation, const Crew& crew);
std::unique_ptr<Stage> PlanMesh(const Progress& progress, uint64_t term);
// Pooled test data is split by the members' speeds. At least one member is ready.
std::unique_ptr<Stage> PlanEvaluation(const v1::JobSpec& spec, const Progress& progress,
                                      const Crew& crew);

}  // namespace regatta
