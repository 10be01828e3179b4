#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/base/time.h"
#include "common/job/evaluation.h"
#include "coordinator/core/crew.h"
#include "coordinator/core/disk_op.h"
#include "coordinator/core/placement.h"
#include "coordinator/core/stage.h"

namespace regatta {

// How the last sentence of its reason begins, if a job fails after its last round and evaluation.
inline constexpr std::string_view kModelIsStored = " The trained model is stored";

// The state machine of one job: from queued to ended, a stage at a time. It does no I/O; what it
// wants stored goes to `outbox`. job.cc has its life cycle, job_tasks.cc its workers' calls,
// job_failures.cc what follows when they fail, job_mesh.cc its replicas' reports and their last
// checkpoint, and job_status.cc what users see.
//
// Invariants:
// - `progress_` is only ever what the disk reported, so a hub round shows once it is stored.
// - No task goes out before its generation is stored, so a TaskRef is never reused.
// - Anything that casts doubt on a stage raises the generation and restores from the disk.
class Job {
 public:
  // A job that was running starts a new generation. `seed` is random, and new in each process.
  Job(JobRecord record, std::optional<Progress> progress, uint64_t seed,
      std::vector<DiskOp>& outbox);

  const std::string& id() const { return record_.id(); }
  const v1::JobSpec& spec() const { return record_.spec(); }
  const JobRecord& record() const { return record_; }
  const std::optional<Progress>& progress() const { return progress_; }
  const Crew& crew() const { return crew_; }
  const std::string& key_digest() const { return key_digest_; }
  bool queued() const { return record_.state() == v1::JOB_STATE_QUEUED; }
  // Also while it is paused for a full disk.
  bool running() const { return record_.state() == v1::JOB_STATE_RUNNING; }
  // It is storing a checkpoint, and then stops running.
  bool stopping() const { return stop_.has_value(); }
  // All that is left is for its scripts to run to their end.
  bool finishing() const {
    return progress_ && progress_->finish_due() && !progress_->evaluation_due();
  }
  // The fewest workers with which it goes on.
  uint32_t least_workers() const { return finishing() ? 1 : spec().workers().min(); }
  // Nothing happens to it until a user asks.
  bool dormant() const { return !queued() && !running() && save_at_ == absl::InfiniteFuture(); }
  // Neither a worker nor the disk is doing anything for it that needs the coordinator.
  bool quiet() const;

  // From users. FailedPrecondition if the state does not allow it.
  void NoteSubmission();
  absl::Status Pause(const std::string& actor);
  absl::Status Resume(const std::string& actor);
  absl::Status Cancel(const std::string& actor);

  // From the scheduler.
  Demand demand() const { return {spec(), owners_, barred_}; }
  std::vector<uint32_t> OpenSlots() const;
  void Start();
  void Requeue();
  void Seat(uint32_t slot, const v1::WorkerInfo& worker);
  void Unseat(uint32_t slot, std::string_view why, absl::Time now, std::string_view actor = "");
  // What the lighthouse says of a member.
  void Observe(uint32_t slot, const v1::Member& pulse);
  // The member gets no more tasks, and is unseated once it has none.
  void Drain(uint32_t slot, const std::string& actor);
  // Abandons the stage in flight.
  void Restart(std::string_view why);
  // The coordinator itself was stopped for a while, which is not the workers' fault.
  void ForgiveDelay(absl::Time now) { patience_from_ = now; }

  // Does whatever can be done now. Unless `may_begin`, it begins no new stage.
  void Advance(const v1::Quorum& quorum, bool may_begin, absl::Time now);
  // Counts the time since the last call towards what the job was doing then.
  void Account(const v1::Quorum& quorum, absl::Time now);
  void OnDiskDone(const DiskOp& op, const DiskResult& result, absl::Time now);
  // An error met while storing an upload or reading a model for a task of `generation`.
  void OnDiskError(uint64_t generation, const absl::Status& error, uint64_t refused_bytes,
                   absl::Time now);

  // From workers. Aborted: the task is not wanted.
  v1::Assignment AssignmentOf(uint32_t slot) const;
  absl::StatusOr<v1::Task> FindTask(const v1::TaskRef& ref);
  // Of the holder of a task that FindTask finds.
  uint32_t SlotOf(const v1::TaskRef& ref) { return HolderOf(ref)->slot; }
  // The id of the worker that has the task, or whose failure at it would still count. Empty if the
  // task is over. Aborted if it has yet to be made.
  absl::StatusOr<std::string> OwnerOf(const v1::TaskRef& ref) const;
  // What a Score task fetches.
  std::vector<Update> Snapshot() const {
    return unscored_ ? unscored_->updates : std::vector<Update>();
  }
  absl::StatusOr<v1::LeaseResponse> Lease(const v1::LeaseRequest& request, absl::Time now);
  // The answer to a stale or repeated result, which it counts. Nothing if the result is wanted.
  std::optional<absl::Status> Screen(const v1::TaskRef& ref, absl::Time now);
  absl::Status Accept(const v1::TaskResult& result, Upload upload, absl::Time now);
  // Counts a Refusal of the task's upload, and gives it back. One that is final fails the task.
  absl::Status Reject(const v1::TaskRef& ref, const absl::Status& refusal, absl::Time now);
  // `upload` is null unless the request has a checkpoint. Unavailable: one is being stored.
  absl::Status Record(const v1::RecordRequest& request, Upload upload, absl::Time now);
  void OnFailure(const v1::TaskFailure& failure);
  void OnOutput(const std::string& worker, const std::vector<std::string>& lines);

  // Without what only the cluster knows: members' phases, and a shortage of workers.
  v1::JobStatus Status(const v1::Quorum& quorum) const;

 private:
  static constexpr int kMaxTries = 3;
  static constexpr absl::Duration kRetryPeriod = absl::Seconds(1);

  struct Answer {
    v1::TaskRef ref;
    absl::Status status;
  };

  // A stop that waits for a mesh's checkpoint.
  struct PendingStop {
    v1::JobState state;
    std::string reason;
    std::string actor;
    // When the wait began, and when a member was last a replica.
    std::optional<absl::Time> since = {};
    absl::Time replica_seen = {};
    // Whether any member has been a replica meanwhile, and the round at which one has stopped.
    bool had_replicas = false;
    std::optional<uint64_t> round = {};
  };

  uint64_t generation_id() const;
  void Send(decltype(DiskOp::action) action);
  v1::LogEntry Entry(std::string_view kind, std::string_view worker, std::string_view text) const;
  void Note(std::string_view kind, std::string_view worker, std::string_view text,
            std::string_view actor = "");
  void Save();
  // Leaves the running or queued state, and lets the workers go.
  void Stop(v1::JobState state, std::string_view reason, std::string_view actor = "");
  // The same, once a mesh has stored what it has trained.
  void StopAfterCheckpoint(const PendingStop& stop);
  void StopIfStored(absl::Time now);
  // For a job whose last round is stored.
  void Conclude();
  void FollowQuorum(const v1::Quorum& quorum);
  void AdvanceStage(const v1::Quorum& quorum, bool may_begin, absl::Time now);
  // Adds what commits with every round.
  void NameShards(Progress& progress) const;
  void DropStage();
  void NextGeneration();
  std::string_view Phase(const v1::Quorum& quorum) const;
  bool Quorate(const v1::Quorum& quorum) const;
  void OpenStage(uint64_t term, absl::Time now);
  void CloseStage(absl::Time now);
  void CloseEvaluation(const Progress& progress);
  Commit CommitOfStage(absl::Time now);
  void OnStored(const DiskOp& op, absl::Time now);

  void Assign(Member& member, v1::Task task, absl::Time now);
  Member* HolderOf(const v1::TaskRef& ref);
  void Remember(const v1::TaskRef& ref, const absl::Status& status);
  void Count(const absl::Status& refusal, absl::Time now);
  void AcceptData(Member& member, const v1::DataSummary& data);
  void Fail(Member& member, const std::string& error, bool permanent);
  void Strike(Member& member, const std::string& error, bool permanent, int piece_failures);
  bool WaitOutShortage(Member& member, const std::string& error);
  // Ends the members' rests and the bars that are over.
  void EndWaits(absl::Time now);
  // Fails a job that seems to kill its workers.
  void CheckLosses();
  void NoteAdvance();
  // Of the data that the slot's shard has trained on. Zero if it has yet to.
  uint32_t FingerprintOf(uint32_t slot) const;
  bool CanSpare(const Member& member, bool permanent) const;
  void Follow(Progress reported, absl::Time now);

  JobRecord record_;
  std::optional<Progress> progress_;
  uint64_t seed_;
  std::vector<DiskOp>& outbox_;
  std::string key_digest_;
  Crew crew_;
  std::vector<std::string> owners_;
  std::vector<uint32_t> fingerprints_;
  std::map<uint64_t, std::string> barred_;
  // A mesh drops workers for faults of the network too, which pass. By incarnation: how long it was
  // last barred for, and until when.
  struct Bar {
    absl::Duration length;
    std::optional<absl::Time> until;
  };
  std::map<uint64_t, Bar> passing_bars_;
  // Agreed by the first members, and stored with round 0.
  std::optional<v1::DataSummary> data_;

  std::unique_ptr<Stage> stage_;
  // A round that has been trained, while the stage scores it.
  std::optional<Commit> unscored_;
  // An evaluation's sums, while the stage makes figures of their counts.
  std::optional<EvaluationSums> unpooled_;
  absl::Time stage_start_;
  // The stage's deadline runs from here.
  absl::Time patience_from_;
  absl::Time last_checkpoint_;
  uint64_t tasks_made_ = 0;
  std::deque<Answer> answers_;

  // For a mesh: the quorum's term that the stage belongs to, the latest report, the highest round
  // of any, and what the events have said of them.
  std::optional<uint64_t> term_;
  std::optional<Progress> live_;
  uint64_t furthest_round_ = 0;
  absl::Time last_event_ = absl::InfinitePast();
  uint64_t announced_eval_ = 0;

  std::map<std::string_view, absl::Duration> phase_times_;
  // Empty while it does not run.
  std::string_view phase_;
  absl::Time accounted_;

  // A Restore, Commit, SaveEvaluation or SaveOutputs of this generation is unanswered.
  bool storing_ = false;
  int disk_failures_ = 0;
  // Since the job last advanced: the incarnations that were lost early in a task and are not back.
  std::set<uint64_t> lost_;
  // By slot: the furthest that a task has got since the last result.
  std::map<uint32_t, double> furthest_in_task_;
  std::optional<PendingStop> stop_;
  // For the next Restore.
  std::optional<IntactStates> intact_;

  // Set while the disk is full, or something else is short: the error, the room to wait for if any,
  // and when to look again.
  std::string shortage_;
  Backoff disk_backoff_{kRetryPeriod, absl::Seconds(30)};
  uint64_t room_ = 0;
  absl::Time restore_at_ = absl::InfiniteFuture();
  // When the record is next saved, if it has changed.
  absl::Time save_at_ = absl::InfiniteFuture();
};

}  // namespace regatta
