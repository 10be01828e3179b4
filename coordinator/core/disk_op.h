// What the coordinator's state machine asks of the disk. One job's operations are carried out in
// order, and each is answered through Job::OnDiskDone.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/best_round.h"
#include "common/job/plan.h"
#include "coordinator/aggregation/private_mean.h"
#include "storage/progress.h"

namespace regatta {

// The round at which the job ends, as far as `progress` tells.
inline uint64_t LastRound(const Plan& plan, const Progress& progress) {
  return EndsHere(plan.job(), progress) ? progress.round()
                                        : TotalRounds(plan, CountersOf(progress));
}

// Whether all of the job has been trained and evaluated, and its scripts have run to their end.
inline bool IsFinal(const Plan& plan, const Progress& progress) {
  return progress.round() == LastRound(plan, progress) && !progress.evaluation_due() &&
         !progress.finish_due();
}

// The path of an upload that has fully arrived and passed its checks. Whoever made the pointer
// removes the file when the last copy goes, so an aborted round leaves nothing behind.
using Upload = std::shared_ptr<const std::string>;

struct Update {
  Upload upload;
  // The update's weight: the rows of its shard, or the samples that it trained on.
  uint64_t samples = 0;
  uint32_t shard = 0;
  // The rows of the shard. Only `personalized` uses this.
  uint64_t shard_samples = 0;
  // The last two fields are for a script. UpdateFile in aggregation/merge.h explains them.
  double weight_per_sample = 1;
  std::optional<uint32_t> state_of = {};
};

// Stores the record.
struct SaveJob {
  JobRecord record;
};

// A client that has lost its latest private state, and the earlier ones that it still has.
struct IntactStates {
  uint32_t client = 0;
  std::vector<uint32_t> names;
};

// Stores the record, then rolls the job back to its latest intact round, if it has one. Fails with
// FailedPrecondition, and changes no round, if the job's files are missing or no round matches
// `intact`.
struct Restore {
  JobRecord record;
  // Fail with ResourceExhausted unless this many bytes are free.
  uint64_t room = 0;
  // If set, the restored round must name one of these private states for that client.
  std::optional<IntactStates> intact = {};
};

// Combines the updates into the model of `progress.round()`, and stores it, whole or not at all.
// Without a base, the one update is the starting weights. A mesh's one update is its checkpoint.
struct Commit {
  v1::JobSpec spec;
  std::optional<Progress> base;
  // In shard order.
  std::vector<Update> updates;
  // The store fills in the digest, size, time and trust as it writes the round.
  Progress progress;
  v1::RoundMetrics metrics;
  // For a mesh: the metrics of the rounds after `base` and before this round.
  std::vector<v1::RoundMetrics> earlier = {};
  // If the trust rule uses the workers' scores: each client's row of scores.
  std::vector<std::vector<double>> scores = {};
  // For a job with `privacy`: what turns the uploads into their mean.
  Opening opening = {};
};

// Adds an evaluation to the latest round.
struct SaveEvaluation {
  Progress progress;
  uint32_t keep = 0;
  // False if there is no new evaluation, and only other fields of `progress` have changed.
  bool fresh = true;
};

// Stores the record, which has counted another round against the privacy budget.
struct SpendBudget {
  JobRecord record;
  Progress latest;
};

// Stores the files that the main script wrote for the results, and then records that the job's
// scripts have finished.
struct SaveOutputs {
  Progress progress;
  // Null if the script wrote nothing.
  Upload files;
};

struct AppendLog {
  std::vector<v1::LogEntry> entries;
};

struct DeleteJob {};

struct DiskOp {
  std::string job_id;
  uint64_t generation = 0;
  std::variant<SaveJob, Restore, Commit, SaveEvaluation, SpendBudget, SaveOutputs, AppendLog,
               DeleteJob>
      action;
};

// Restore, Commit, SaveEvaluation, SpendBudget and SaveOutputs return the job's latest stored
// round, if it has one. ResourceExhausted means a full disk, Unavailable another shortage, and
// DataLoss a damaged file.
using DiskResult = absl::StatusOr<std::optional<Progress>>;

}  // namespace regatta
