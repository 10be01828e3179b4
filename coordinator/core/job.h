#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/base/time.h"
#include "coordinator/core/dispatcher.h"
#include "coordinator/core/hub_driver.h"
#include "coordinator/core/journal.h"
#include "coordinator/core/mesh_driver.h"
#include "coordinator/core/pace.h"
#include "coordinator/core/roster.h"

namespace regatta {

// If a job fails after its last round and evaluation, the last sentence of its reason begins with
// these words.
inline constexpr std::string_view kModelIsStored = " The trained model is stored";

// The life cycle of one job, from queued to ended: when it starts, begins a new generation, stops
// or fails. Every event about the job comes here, and goes on to the part that it concerns. The
// Journal has what is stored, the Roster the workers, the Dispatcher their tasks, and a RoundDriver
// the round in flight. None of them does I/O; what they want stored goes to `outbox`.
//
// Invariants:
// - No task goes out before its generation is stored, so a TaskRef is never reused.
// - Anything that casts doubt on the work in flight raises the generation and restores from disk.
// - Only a running job has members.
class Job {
 public:
  // A job that was running starts a new generation. `seed` is random, and new in each process.
  // `date` is kept up to date by the caller, and is only for what users see.
  Job(JobRecord record, std::optional<Progress> progress, uint64_t seed, const absl::Time& date,
      std::vector<DiskOp>& outbox);
  // A Job cannot be copied, because its parts refer to one another.
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  const std::string& id() const { return record().id(); }
  const v1::JobSpec& spec() const { return record().spec(); }
  const Plan& plan() const { return journal_.plan(); }
  const JobRecord& record() const { return journal_.record(); }
  const std::optional<Progress>& progress() const { return journal_.progress(); }
  const Roster& roster() const { return roster_; }
  const std::string& key_digest() const { return key_digest_; }
  bool queued() const { return record().state() == v1::JOB_STATE_QUEUED; }
  // This stays true while the job is paused for a full disk.
  bool running() const { return record().state() == v1::JOB_STATE_RUNNING; }
  // Whether the job is storing a checkpoint, after which it stops running.
  bool stopping() const { return stop_.has_value(); }
  // The fewest workers with which the job can go on.
  uint32_t least_workers() const { return journal_.finishing() ? 1 : spec().workers().min(); }
  // Whether nothing will happen to the job until a user asks, or the scheduler starts it.
  bool dormant() const {
    return !running() && !journal_.save_pending() &&
           !(queued() && (journal_.storing() || roster_.has_passing_bars()));
  }
  // Whether the job has no disk operation in flight, and no task whose result needs the
  // coordinator.
  bool quiet() const;
  // Whether the job is a mesh whose replicas have been started.
  bool replicating() const { return mesh_ != nullptr && mesh_->replicating(); }
  // Whether a worker is about to leave the job's mesh, which it does after a checkpoint.
  bool has_draining_replica() const;

  // Requests from users. They fail with FailedPrecondition if the job's state does not allow them.
  void NoteSubmission();
  absl::Status Pause(const std::string& actor);
  absl::Status Resume(const std::string& actor);
  absl::Status Cancel(const std::string& actor);
  // Whether the job could go on with these settings. Unavailable while a round is being stored.
  absl::Status CheckChange(const v1::JobSpec& changed, bool resume) const;
  // Applies and logs a change that has passed CheckChange. Unless the change concerns only the
  // queue, the caller has made a new Job for it, because a Job's parts keep the plan that they
  // began with.
  void NoteChange(const v1::JobSpec& changed, std::string_view text, const std::string& actor);
  void Save() { journal_.Save(); }

  // Calls from the scheduler.
  void Start();
  void Requeue();
  void Seat(uint32_t slot, const v1::WorkerInfo& worker);
  void Unseat(uint32_t slot, std::string_view why, absl::Time now, std::string_view actor = "");
  // Records what the lighthouse says of a member.
  void Observe(uint32_t slot, const v1::Member& pulse) { roster_.Observe(slot, id(), pulse); }
  // The member gets no more tasks, and is unseated once it has none.
  void Drain(uint32_t slot, const std::string& actor);
  // Abandons the work in flight.
  void Restart(std::string_view why);
  // Like Restart, and also counts a failure that nothing else has counted. `unseen` is as in
  // Pace::OnFailure.
  void RestartAfterFailure(std::string_view why, absl::Duration unseen = absl::ZeroDuration());
  // Restarts the round's deadline after a pause of the coordinator, which is not the workers'
  // fault.
  void ForgiveDelay(absl::Time now) { hub_.RestartDeadline(now); }

  // Does whatever can be done now. Unless `may_begin`, it begins no new work.
  void Advance(const v1::Quorum& quorum, bool may_begin, absl::Time now);
  // Counts the time since the last call towards what the job was doing then.
  void Account(const v1::Quorum& quorum, absl::Time now);
  void OnDiskDone(const DiskOp& op, const DiskResult& result, absl::Time now);
  // Handles an error met while storing an upload or reading a model for a task of `generation`.
  void OnDiskError(uint64_t generation, const absl::Status& error, uint64_t refused_bytes,
                   absl::Time now);

  // Calls from workers. Aborted means that the task is no longer wanted.
  v1::Assignment AssignmentOf(uint32_t slot) const;
  absl::StatusOr<v1::Task> FindTask(const v1::TaskRef& ref) const { return dispatcher_.Find(ref); }
  // The slot of the member that holds the task. The task must be one that FindTask finds.
  uint32_t SlotOf(const v1::TaskRef& ref) const { return dispatcher_.HolderOf(ref)->slot; }
  // Dispatcher describes OwnerOf and Screen.
  absl::StatusOr<std::string> OwnerOf(const v1::TaskRef& ref) const {
    return dispatcher_.OwnerOf(ref);
  }
  std::optional<absl::Status> Screen(const v1::TaskRef& ref, absl::Time now) {
    return dispatcher_.Screen(ref, now);
  }
  // The updates that a Score task fetches.
  std::vector<Update> UnscoredUpdates() const { return hub_.UnscoredUpdates(); }
  absl::StatusOr<v1::LeaseResponse> Lease(const v1::LeaseRequest& request, absl::Time now);
  absl::Status Accept(const v1::TaskResult& result, Upload upload, absl::Time now);
  // Counts a Refusal of the task's upload, and returns it. The task fails too, unless the refusal
  // is DataLoss, after which the worker may send the upload again.
  absl::Status Reject(const v1::TaskRef& ref, const absl::Status& refusal, absl::Time now);
  // Takes a replica's report. `upload` is null unless the request has a checkpoint. Unavailable
  // means that another checkpoint is being stored.
  absl::Status Record(const v1::RecordRequest& request, Upload upload, absl::Time now);
  void OnFailure(const v1::TaskFailure& failure);
  void OnOutput(const std::string& worker, const std::vector<std::string>& lines);

  // The job's status, without what only the Cluster knows: the members' phases, and any shortage of
  // workers.
  v1::JobStatus Status(const v1::Quorum& quorum) const;

 private:
  // A stop that waits for a mesh's checkpoint.
  struct PendingStop {
    v1::JobState state;
    std::string reason;
    std::string actor;
  };

  // The Restore with which a generation begins, and what holds it up.
  struct Recovery {
    // When to ask for the Restore. Infinite once it has been asked for.
    absl::Time at = absl::InfiniteFuture();
    // Set while the disk is full, or another resource is short: the error, and how many free bytes
    // to wait for.
    std::string shortage;
    uint64_t room = 0;
    std::optional<IntactStates> intact;
  };

  // The time that the job has spent in each phase, up to `until`.
  struct PhaseTimes {
    std::map<std::string_view, absl::Duration> totals;
    // The current phase. Empty while the job does not run.
    std::string_view current;
    absl::Time until;
  };

  // Whether the rounds that remain are a mesh's.
  bool in_mesh() const { return mesh_ != nullptr && !journal_.finishing(); }
  // The driver of the rounds that remain.
  const RoundDriver& rounds() const;
  bool Quorate(const v1::Quorum& quorum) const { return rounds().Quorate(quorum, least_workers()); }

  void NextGeneration();
  // Leaves the running or queued state, and lets the workers go.
  void Stop(v1::JobState state, std::string_view reason, std::string_view actor = "");
  // Like Stop, but first lets a mesh store what it has trained.
  void StopAfterCheckpoint(PendingStop stop);
  void StopIfStored(absl::Time now);
  // Counts the time, and stops the job at its limit.
  void KeepTime(absl::Time now);
  // Ends a job whose last round is stored. The job fails if its last evaluation is unsound.
  void Conclude();
  absl::Status Drive(const v1::Quorum& quorum, bool may_begin, absl::Time now);
  // Whether enough members have loaded their data. The first ones settle what the job's data is.
  absl::StatusOr<bool> GatherMembers();

  uint32_t FingerprintOf(uint32_t slot) const;
  void AcceptData(Member& member, const v1::DataSummary& data);
  // Bars and unseats a member whose site's policy does not allow the job.
  void AcceptRefusal(Member& member, const std::string& rule);
  void RequeueIfRefused();
  // Takes the member's task back without blame. The member worked on the task until `until`.
  void Release(Member& member, absl::Time until);
  void Fail(Member& member, const std::string& error, bool permanent);
  void Strike(Member& member, const std::string& error, bool permanent, int piece_failures);

  std::string_view Phase(const v1::Quorum& quorum) const;
  // What the job is waiting for, in words. Empty if it is not waiting.
  std::string WaitingFor(const v1::Quorum& quorum) const;
  // How much of a hub's training in flight is done, in rounds.
  double RoundsInFlight() const;

  Journal journal_;
  const absl::Time& date_;
  Pace pace_{*journal_.record().mutable_times()};
  absl::Time times_saved_ = absl::InfinitePast();
  Roster roster_;
  Dispatcher dispatcher_{journal_, roster_};
  HubDriver hub_{journal_, roster_, dispatcher_};
  // Null unless the job trains in a mesh.
  std::unique_ptr<MeshDriver> mesh_;

  std::string key_digest_;
  std::optional<PendingStop> stop_;
  // A site has refused the job, and others have yet to answer.
  bool refused_ = false;
  Recovery recovery_;
  // The number of disk failures since a round was last stored.
  int disk_failures_ = 0;
  Backoff disk_backoff_;
  PhaseTimes phase_times_;
};

}  // namespace regatta
