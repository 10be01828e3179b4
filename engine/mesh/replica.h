#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "engine/mesh/progress_tracker.h"

namespace regatta {

// What a replica knows of the place that its checkpoints go to.
struct ArchiveStanding {
  // The round of the latest checkpoint that is known to be stored, and of the latest that is stored
  // or on its way.
  uint64_t stored_round = 0;
  uint64_t offered_round = 0;
  // The last call did not get through.
  bool muted = false;
  // The coordinator refused something for good.
  absl::Status refusal = {};
};

// A replica's side of mesh.proto, for one task or one launch. It does no I/O and reads no clock:
// its shell tells it of events, asks for the Next action, and carries that out. The shells are
// MeshSession, for a lighthouse or for fixed ranks, and the simulation's.
//
// Invariants:
// - It asks for work only while it holds the attempt's version.
// - Its version moves on only by a verdict on an attempt that it voted for.
// - Every attempt that it takes up ends with exactly one Apply or Drop.
class Replica {
 public:
  using Response = std::shared_ptr<const v1::ReplicateResponse>;

  struct Orders {
    Plan plan;
    v1::DataSummary data;
    // The fields of a request that say who the replica is, and in which term.
    v1::ReplicateRequest identity;
    // What goes with the tensors of the checkpoint.
    internal::TrackerState checkpoint;
    // Nobody joins or leaves, so a failure is final, and the replica ends when the job does.
    bool fixed_ranks = false;
  };

  // What may change at any time, beside the responses.
  struct Conditions {
    bool draining = false;
    bool pausing = false;
    ArchiveStanding archive = {};
  };

  // Wait until a response comes or the conditions change, and no longer than `until`.
  struct Wait {
    absl::Time until = absl::InfiniteFuture();
  };
  // Send `request()`.
  struct Send {};
  // Form the attempt's process group, in place of the last one.
  struct JoinGroup {};
  // Serve the committed state to the peers that heal from this replica, until Apply or Drop.
  struct OfferState {};
  // Take the state of the rank `source`, or the checkpoint's state if `source` is negative. Then
  // call OnLoaded.
  struct LoadState {
    int source = -1;
  };
  // Undo what has been trained since the last commit.
  struct Rewind {};
  // Train or evaluate this replica's share, as the tracker says. Then call OnWork.
  struct Work {
    // The deal is the same as in the last attempt, and what was trained then still counts.
    bool continued = false;
    // The shards are to be put together for a checkpoint, before the vote.
    bool gather = false;
  };
  // Every participant has trained, so their changes can be summed.
  struct Exchange {};
  // The attempt has committed. Apply its sum, unless `weight` is zero, before calling Next again.
  struct Apply {
    uint64_t samples = 0;
    double weight = 0;
    uint64_t round = 0;
  };
  // The attempt is over without a commit.
  struct Drop {};
  // Tell the archive of the tracker's progress.
  struct Report {};
  // Give the archive this state, with the committed tensors unless it has those already.
  struct Store {
    internal::TrackerState state;
    bool tensors = false;
  };
  // The task is over. Unless the status is OK, it has failed.
  struct End {
    absl::Status status;
  };
  using Action = std::variant<Wait, Send, JoinGroup, OfferState, LoadState, Rewind, Work, Exchange,
                              Apply, Drop, Report, Store, End>;

  // The orders for this worker's Replicate task. `address` is that of the worker's ProbePort.
  static Orders OrdersOf(const v1::Assignment& assignment, const std::string& worker,
                         uint64_t incarnation, const std::string& address);

  // `held` is what an earlier task has left, or null.
  Replica(Orders orders, std::unique_ptr<ProgressTracker> held);
  // Gives up the tracker, for the next task. Null if the replica holds no version, as after a
  // commit that it failed to apply.
  std::unique_ptr<ProgressTracker> Release() &&;

  // `date` is only for the metrics.
  Action Next(const Conditions& conditions, absl::Time now, absl::Time date);

  void OnResponse(Response response) { latest_ = std::move(response); }
  // The replica's tensors are about to be replaced. Until OnLoaded, they belong to no version.
  void OnLoading();
  void OnLoaded(internal::TrackerState state);
  // Under `local_sgd` and `diloco`: the share is trained. Exchange follows, and then OnWork.
  void OnTrained();
  // `pooled` has the figures of an evaluation, if the ranks have added them up by themselves.
  void OnWork(v1::Contribution part, const Conditions& conditions,
              std::optional<EvaluationSums> pooled = std::nullopt);
  // The replica cannot go on with the attempt, for a cause that may lie with its peers.
  // `unreachable` are ranks. If it has failed to carry out an Apply, the task ends.
  void OnFailure(absl::Status cause, std::vector<size_t> unreachable, absl::Time now);

  // Whether the attempt in hand can still commit.
  bool Open(const Conditions& conditions) const;
  const Plan& plan() const { return orders_.plan; }
  const v1::ReplicateRequest& request() const { return request_; }
  // The attempt in hand, or the last one, and this replica's rank in it.
  const v1::Attempt& attempt() const { return taken_->attempt(); }
  int rank() const { return rank_; }
  // Only for a replica that holds a version.
  ProgressTracker& tracker() const { return *tracker_; }

 private:
  enum class Phase {
    kIdle,
    kPreparing,
    kLoading,
    kWorking,
    kAwaitingSlowest,
    kVoted,
    kDoubting,
    kApplying
  };

  bool StopsAlone(const Conditions& conditions) const;
  Action Decide(const Conditions& conditions, absl::Time now, absl::Time date);
  Action StopForPause(const Conditions& conditions, absl::Time now);
  Action TakeAttempt(const Conditions& conditions);
  Action BeginWork(const Conditions& conditions, absl::Time now);
  Action VoteAgainst();
  Action TakeVerdict(absl::Time now, absl::Time date);
  void AfterCommit(const Conditions& conditions);
  v1::Vote& BeginVote();

  Orders orders_;
  std::unique_ptr<ProgressTracker> tracker_;
  v1::ReplicateRequest request_;
  // The latest response, and the one that the attempt in hand came with.
  Response latest_ = std::make_shared<v1::ReplicateResponse>();
  Response taken_ = latest_;
  Phase phase_ = Phase::kIdle;
  // Actions that have been decided, and come first.
  std::deque<Action> queued_;
  int rank_ = 0;
  uint64_t group_ = 0;
  // When the current phase's wait ends, and when it is this replica's turn to store a checkpoint
  // for a pause.
  std::optional<absl::Time> resume_at_;
  std::optional<absl::Time> turn_at_;

  uint64_t deal_ = 0;
  absl::Time dealt_at_;
  // Whether the tensors may differ from what was committed, as an earlier task may have left them.
  bool stepped_ = true;
  std::optional<EvaluationSums> pooled_;
  // From the last verdict: whether its state is to be stored, and whether this replica speaks to
  // the archive for all.
  bool checkpoint_ = false;
  bool speaks_ = false;
  // Under `fsdp`: the last round whose shards need no gathering.
  uint64_t gathered_round_;
  // The shards have been gathered, and not yet given to the archive.
  bool gathered_ = false;

  absl::Status failure_;
  std::vector<size_t> accused_;
  // Votes against since the last commit, and the tasks that took part in those attempts.
  int failures_ = 0;
  std::string failed_with_;
};

}  // namespace regatta
