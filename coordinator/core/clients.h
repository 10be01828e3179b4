// The private states of `personalized` clients and of a script's shards, and the clients' scores.
#pragma once

#include <memory>

#include "coordinator/core/disk_op.h"
#include "coordinator/core/task_group.h"

namespace regatta {

// Tells a client's task which private states it has as of `progress`.
void NamePrivateStates(const Progress& progress, uint32_t client, v1::Task& task);

// Whose state the task of a script in `slot` begins with, if it has one. A site keeps to its own,
// and so does a shard that trains, unless it joins `local_sgd` or `diloco`. Anything else takes
// that of the last round's lowest shard. In a mesh, all state is in the checkpoint.
std::optional<uint32_t> StateHolder(const Plan& plan, const Progress& progress,
                                    const v1::Task& task, uint32_t slot);

// Adds the states that a script's shards reported to the round's commit, which has their updates.
void AddShardStates(const Plan& plan, const std::vector<Outcome>& trained, Commit& commit);

// Makes `best`, which may be `progress` itself, the best round as of `progress`.
void MarkBest(const Progress& best, Progress& progress);

// What a worker may remove of a job that has succeeded with `last`. Nothing if that is not known.
std::optional<v1::JobRelease> ReleaseOf(const Plan& plan, const Progress& last,
                                        const std::string& worker);

// A Refusal unless the scores and predictions in the result could be of this task.
absl::Status CheckScores(const v1::JobSpec& spec, const v1::Task& task,
                         const v1::TaskResult& result);

// Adds what the clients reported with their updates to the round's commit.
void AddClients(const std::vector<Outcome>& trained, Commit& commit);

// Whether the clients have to validate the updates before those are mixed.
bool NeedsScoring(const Commit& commit);
// A client that has gone by then takes nothing from the others.
std::unique_ptr<TaskGroup> ScoringTasks(const Commit& commit);
void AddScores(const std::vector<Outcome>& scored, Commit& commit);

}  // namespace regatta
