#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "coordinator/core/dispatcher.h"
#include "coordinator/core/round_driver.h"

namespace regatta {

// Drives the rounds of a mesh. It makes every member a replica for the rest of the generation, and
// then only follows their reports and stores their checkpoints. The lighthouse decides the rest.
//
// Invariants:
// - All the replicas of a generation begin from one checkpoint, in one term of the quorum.
// - The journal's report only moves on to later versions, and a checkpoint to later rounds.
class MeshDriver final : public RoundDriver {
 public:
  MeshDriver(Journal& journal, Roster& roster, Dispatcher& dispatcher)
      : plan_(journal.plan()), journal_(journal), roster_(roster), dispatcher_(dispatcher) {}

  bool Quorate(const v1::Quorum& quorum, uint32_t least) const override;
  absl::Status Advance(const Moment& moment) override;
  void Abandon() override;
  std::string_view Phase() const override { return replicating() ? "training" : "loading"; }
  uint64_t RoomNeeded(uint64_t refused_bytes) const override;

  // Whether this generation's replicas have been started, and not dismissed.
  bool replicating() const { return replicate_.has_value(); }
  // Why the job needs a new generation, or nothing. If the quorum's generation is later than the
  // job's, this raises the job's generation to match.
  std::optional<std::string_view> FollowQuorum(const v1::Quorum& quorum);
  // Takes a replica's report. `upload` is null unless the report has a checkpoint. Returns a
  // Refusal if the report is unsound, and Unavailable while another checkpoint is being stored.
  absl::Status Record(const v1::RecordRequest& request, Upload upload, absl::Time now);
  // Takes back the replicas' tasks, as there is nothing more for them to do.
  void DismissReplicas();

  // Whether replicas could store what they have trained, if they were asked to stop.
  bool CanCheckpoint() const;
  // Begins to wait for the replicas to store a checkpoint and stop. Nothing changes if the wait has
  // already begun.
  void AwaitCheckpoint();
  // Whether the wait for a checkpoint is over, with or without a checkpoint. It logs the rounds
  // that are lost.
  bool EndWait(absl::Time now);
  // Call this when the job has stopped running.
  void OnStopped();
  // A user has resumed the job, so rounds that it reached before count as progress again.
  void OnResumed() { furthest_round_ = 0; }

 private:
  struct CheckpointWait {
    // When the wait began, and when a member was last a replica.
    std::optional<absl::Time> since;
    absl::Time replica_seen;
    // Whether any member has been a replica during the wait, and the highest round at which a
    // replica has stopped.
    bool had_replicas = false;
    std::optional<uint64_t> round;
  };

  bool ReplicasAreStopping() const { return wait_ && wait_->had_replicas; }
  // Logs the heals that no earlier report had.
  void NoteHeals(const v1::MeshProgress& report);
  void Follow(Progress reported, absl::Time now);
  absl::Status StoreCheckpoint(const Progress& base, const v1::RecordRequest& request,
                               Upload upload);

  const Plan& plan_;
  Journal& journal_;
  Roster& roster_;
  Dispatcher& dispatcher_;

  // The task of this generation's replicas.
  std::optional<v1::Task> replicate_;
  // Whether a script's last round and evaluation are on their way to the disk, so replicas may
  // leave.
  bool trained_ = false;
  std::optional<CheckpointWait> wait_;
  // The highest round of any report. The next two say when a round was last logged, and which
  // round's evaluation was.
  uint64_t furthest_round_ = 0;
  absl::Time last_event_ = absl::InfinitePast();
  uint64_t announced_eval_ = 0;
};

}  // namespace regatta
