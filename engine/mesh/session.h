#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "engine/mesh/archive.h"
#include "engine/mesh/quorum.h"

namespace regatta {

class MeshSession;

// A model and its optimisers, as one replica of a mesh. Unavailable means trouble that may lie with
// its peers.
class Replicable {
 public:
  enum class Purpose { kHealing, kCheckpoint };

  virtual ~Replicable() = default;

  // Trains or evaluates the session's share, commits it, and applies the result.
  virtual absl::Status Step(MeshSession& session) = 0;

  // Its waits for the other ranks call the session's KeepWaiting.
  virtual absl::Status JoinGroup(const Seat& seat, MeshSession& session) = 0;
  // FailedPrecondition if the tensors are not this job's. Every rank reads them in the same order.
  virtual absl::Status Load(const TensorSource& tensors) = 0;
  // Undoes what has been trained since the last commit.
  virtual absl::Status Rewind() = 0;
  // The committed state, in memory. For healing it need only last until the next commit.
  virtual absl::StatusOr<TensorSource> Committed(Purpose purpose) = 0;
  // Writes a checkpoint there. Under `fsdp` every rank calls it, and only the first has a path.
  virtual absl::Status Save(const Path& path) = 0;
};

// Carries out a Replica's actions, for a caller that owns the loop:
//
//   while (session.Begin()) { train the share; exchange; session.Commit(work); apply the sum; }
//
// A step that fails goes to Abort, which says whether the loop may go on.
class MeshSession {
 public:
  struct Surroundings {
    Quorum& quorum;
    Archive& archive;
    Replicable& replicable;
    // Called during waits, with how long to rest. Aborted means that the task was taken back.
    std::function<absl::Status(absl::Duration rest)> tick;
    std::function<void(std::string_view phase)> enter;
  };

  // `held` has the tracker of the version that the caller's tensors hold, or null. The session
  // takes that tracker. When the session ends, it puts back the tracker of the version that the
  // tensors then hold.
  MeshSession(Replica::Orders orders, std::unique_ptr<ProgressTracker>& held, Surroundings around);
  MeshSession(const MeshSession&) = delete;
  MeshSession& operator=(const MeshSession&) = delete;
  ~MeshSession();

  // Joins attempts, heals and stores checkpoints, until there is a share to work on. False: the
  // replica has left, with its state stored.
  absl::StatusOr<bool> Begin() { return Advance(/*until_group=*/false); }
  // Like Begin, but returns as soon as a process group has formed.
  absl::StatusOr<bool> JoinGroup() { return Advance(/*until_group=*/true); }
  // The usual loop around Replicable::Step.
  absl::Status Run();

  // These describe the share in hand.
  const Plan& plan() const { return replica_.plan(); }
  ProgressTracker& tracker() const { return replica_.tracker(); }
  const v1::Attempt& attempt() const { return replica_.attempt(); }
  int rank() const { return replica_.rank(); }
  const std::string& worker() const { return replica_.request().replica().worker(); }
  // Whether the training of this share in the attempt before still counts.
  bool continued() const { return work_.continued; }
  bool pausing() const { return around_.quorum.pausing(); }
  // Whether to leave the share unfinished. An evaluation that does so sets `pausing` in its
  // contribution.
  bool CutsShort() const { return around_.quorum.CutsShort(tracker().evaluating()); }

  // These two give Unavailable once the attempt is over. KeepWaiting is for a wait on the other
  // ranks, and now and then looks for a rank that cannot be reached.
  absl::Status CheckOpen();
  absl::Status KeepWaiting();
  // Whether the quorum has no attempt for this replica any more, whatever it is doing.
  bool Placeless() const;
  // The share is done, and what follows is a wait for the other ranks.
  absl::Status BeginSync();
  // Like BeginSync, after local steps. It returns only once every rank has trained, because a
  // collective would time out while waiting for a slow rank.
  absl::Status AwaitSlowest();
  // Votes for the attempt. Unavailable if it does not commit. `pooled` is as for Replica::OnWork.
  absl::StatusOr<Replica::Apply> Commit(v1::Contribution work,
                                        std::optional<EvaluationSums> pooled = std::nullopt);
  // Gives the attempt up. OK if the replica can go on with the next.
  absl::Status Abort(const absl::Status& cause);

 private:
  Replica::Conditions conditions() const;
  Replica::Action Next();
  absl::StatusOr<bool> Advance(bool until_group);
  // Carries out waits and requests until there is a `Wanted` action, or the attempt is dropped.
  template <typename Wanted>
  absl::StatusOr<Wanted> AwaitAction(bool probing);
  absl::Status Do(const Replica::Action& action);
  absl::Status Wait(absl::Time until);
  absl::Status OfferState();
  absl::Status LoadState(int source);
  absl::Status Store(const Replica::Store& store);
  absl::Status ProbePeers();
  void PutOffProbe();

  std::unique_ptr<ProgressTracker>& held_;
  Surroundings around_;
  internal::TrackerState checkpoint_;
  Replica replica_;
  Replica::Response latest_;
  Replica::Work work_;
  std::unique_ptr<HealingSource> serving_;
  absl::Time probe_at_;
  // The ranks that the last probe could not reach.
  std::vector<size_t> unreachable_;
};

}  // namespace regatta
