#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "worker/launch/checkpoint_folder.h"
#include "worker/native/strategies/replica_state.h"
#include "worker/native/trainer/launch_report.h"
#include "worker/native/training/workload.h"

namespace regatta {

// One rank of `worker launch`, from meeting the others to the results. Only rank 0 reads the
// starting weights and the checkpoints, and only it writes, so the ranks need share no files.
class LaunchedRank {
 public:
  explicit LaunchedRank(const internal::LaunchOrder& order);

  // Cancelled: it has checkpointed, and the job is not done. LibTorch's exceptions pass through.
  absl::Status Run();
  // Once Run has ended, in any way.
  void LetGoOfResults();
  // From any thread. False if training has not begun, so that there is nothing to wait for.
  bool Stop();
  // For stdout.
  const std::string& last_words() const { return last_words_; }

 private:
  bool first() const { return order_.place().rank() == 0; }
  const ProgressTracker& course() const { return *state_->course(); }

  absl::Status Connect();
  absl::Status LoadData();
  // On rank 0: the tensors to start from, with record_ set to go with them.
  absl::StatusOr<Bundle> FindStart();
  absl::Status LoadState();
  absl::Status Train();
  void ShowEvaluation() const;
  void ShowProgress() const;
  absl::Status Checkpoint();
  // A digest of the data and of the starting weights.
  std::string DataDigest() const;
  // Puts the results of one checkpoint together in `folder`.
  absl::Status Stage(const internal::LaunchRecord& record, const Path& folder) const;
  absl::Status Conclude(bool done);

  const internal::LaunchOrder& order_;
  // The job, with `single` as `ddp` on one rank.
  v1::JobSpec spec_;
  absl::Time deadline_ = absl::InfiniteFuture();
  std::atomic<bool> training_ = false;
  std::atomic<bool> stopping_ = false;
  // On rank 0.
  std::unique_ptr<ResultsFolder> results_;
  std::unique_ptr<CheckpointFolder> folder_;
  std::unique_ptr<Group> group_;
  std::vector<std::string> devices_;
  Workload workload_;
  std::unique_ptr<Learner> learner_;
  std::unique_ptr<ReplicaState> state_;
  // Of the latest checkpoint.
  internal::LaunchRecord record_;
  LaunchProfile profile_;
  absl::Time shown_at_ = absl::InfinitePast();
  std::string last_words_;
};

}  // namespace regatta
