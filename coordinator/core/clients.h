// Keeps track of the private states of `personalized` clients and of a script's shards, and of the
// scores that clients give one another's updates. A private state is known here only by its name,
// which is a digest.
#pragma once

#include <memory>

#include "coordinator/core/disk_op.h"
#include "coordinator/core/task_group.h"

namespace regatta {

// Tells a client's task which private states it has as of `progress`.
void NamePrivateStates(const Progress& progress, uint32_t client, v1::Task& task);

// The shard whose saved state a script's task in `slot` starts from, if any. A site always uses its
// own state. So does a shard that trains, unless it is joining `local_sgd` or `diloco` after
// missing the last round. Any other task uses the state of the lowest shard that trained in the
// last round. A mesh has no such states, as everything is in its checkpoint.
std::optional<uint32_t> StateHolder(const Plan& plan, const Progress& progress,
                                    const v1::Task& task, uint32_t slot);

// Adds the states that a script's shards reported to the round's commit, which has their updates.
void AddShardStates(const Plan& plan, const std::vector<Outcome>& trained, Commit& commit);

// Makes `best`, which may be `progress` itself, the best round as of `progress`.
void MarkBest(const Progress& best, Progress& progress);

// Says which files a worker may remove for a job that has succeeded, with `last` as its last round.
// Nothing if that is not known.
std::optional<v1::JobRelease> ReleaseOf(const Plan& plan, const Progress& last,
                                        const std::string& worker);

// A Refusal unless the scores and predictions in the result could be of this task.
absl::Status CheckScores(const v1::JobSpec& spec, const v1::Task& task,
                         const v1::TaskResult& result);

// Adds what the clients reported with their updates to the round's commit.
void AddClients(const std::vector<Outcome>& trained, Commit& commit);

// Whether the clients have to validate the updates before those are mixed.
bool NeedsScoring(const Commit& commit);
// The tasks in which each client scores the round's updates. A client that has left before it
// scores takes nothing from the others.
std::unique_ptr<TaskGroup> ScoringTasks(const Commit& commit);
void AddScores(const std::vector<Outcome>& scored, Commit& commit);

}  // namespace regatta
