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
  // Its weight: the rows of its shard, or the samples that it trained.
  uint64_t samples = 0;
  uint32_t shard = 0;
  // For `personalized`.
  uint64_t shard_samples = 0;
  // These two are for a script, and are as in UpdateFile.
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

// Stores the record, then rolls the job back to its latest intact round, if it has one.
// FailedPrecondition, changing no round, if the job's files are not there or no round suits.
struct Restore {
  JobRecord record;
  // Fail with ResourceExhausted unless this many bytes are free.
  uint64_t room = 0;
  // The round must have one of these.
  std::optional<IntactStates> intact = {};
};

// Combines the updates into the model of `progress.round()`, and stores it, whole or not at all.
// Without a base, the one update is the starting weights. A mesh's one update is its checkpoint.
struct Commit {
  v1::JobSpec spec;
  std::optional<Progress> base;
  // In shard order.
  std::vector<Update> updates;
  // Its digest, size, time and trust are filled in on the way.
  Progress progress;
  v1::RoundMetrics metrics;
  // For a mesh: the lines between the base's and that one.
  std::vector<v1::RoundMetrics> earlier = {};
  // For trust that workers score: a row for each client.
  std::vector<std::vector<double>> scores = {};
  // For a private job.
  Opening opening = {};
};

// Adds an evaluation to the latest round.
struct SaveEvaluation {
  Progress progress;
  uint32_t keep = 0;
  // False if only the rest of `progress` has changed.
  bool fresh = true;
};

// Stores the record, which has counted another round against the privacy budget.
struct SpendBudget {
  JobRecord record;
  Progress latest;
};

// Stores what the main script wrote for the results, and then that the job needs no more.
struct SaveOutputs {
  Progress progress;
  // Null if it wrote nothing.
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

// After those from Restore to SaveOutputs: the job's latest stored round, if any.
// ResourceExhausted means a full disk, Unavailable another shortage, and DataLoss a damaged file.
using DiskResult = absl::StatusOr<std::optional<Progress>>;

}  // namespace regatta
