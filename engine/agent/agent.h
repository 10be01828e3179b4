#pragma once

#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "regatta/v1/hub.pb.h"
#include "regatta/v1/lighthouse.pb.h"

namespace regatta {

// A worker's membership of the cluster: what it claims, when its trainer is of no more use, and
// when it leaves. It does no I/O and reads no clock, so the daemon and the simulation both run it.
class Agent {
 public:
  struct Settings {
    // How long a task may go on after a request to leave.
    absl::Duration grace = absl::ZeroDuration();
    absl::Duration exit_when_idle = absl::InfiniteDuration();
  };

  // What a new assignment asks of the worker, beyond passing it on to the trainer.
  struct Change {
    // The worker's job has changed, perhaps to none.
    bool job = false;
    // The files that the worker's last job has left on the disk may go.
    bool files = false;
    // What the trainer holds is of no more use: it is another job's, or comes from a generation
    // that the job no longer lists.
    bool trainer = false;
  };

  Agent(v1::WorkerInfo self, Settings settings) : self_(std::move(self)), settings_(settings) {}

  const v1::Assignment& assignment() const { return assignment_; }
  absl::Duration heartbeat_timeout() const { return heartbeat_timeout_; }

  // Nothing if the assignment stays as it is.
  std::optional<Change> Follow(const v1::AttendResponse& response);
  // Whether there is a task that has not failed here.
  bool HasWork() const;
  // The worker's heartbeat message, without the fields that only the trainer knows.
  v1::Member Claim() const;

  // The task to blame for a trainer that has ended.
  const v1::TaskRef& TaskInHand() const;
  // Whether the failure is one to report.
  bool NoteFailure(const v1::TaskFailure& failure);
  // Whether the worker has been out of touch with the cluster for the job's `timeouts.stall`.
  bool Abandoned(bool has_coordinator, bool has_lighthouse, absl::Time now);

  // An error once the worker must give up, as its id is taken or its token refused. `standing` is
  // the lighthouse's last answer, which came at `heard_at`, and `refusal` the coordinator's.
  absl::Status CheckStanding(absl::Status standing, absl::Time heard_at,
                             const absl::Status& refusal, absl::Time now);
  // Asks the worker to leave, and gives the time that its task has left. After a second request
  // there is no time left.
  absl::Duration AskToLeave(absl::Time now);
  // Why to exit now; empty to go on.
  std::string_view ReasonToExit(bool has_coordinator, absl::Time now);

 private:
  v1::WorkerInfo self_;
  Settings settings_;
  v1::Assignment assignment_;
  absl::Duration heartbeat_timeout_ = absl::InfiniteDuration();
  // The generation of the last task.
  uint64_t generation_id_ = 0;
  v1::TaskRef failed_task_;
  // The last task, if it was a Replicate task. A trainer's death can end a mesh's generation, and
  // so take the task away, before the daemon notices the death.
  v1::TaskRef last_replica_task_;
  bool was_accepted_ = false;
  absl::Time cut_off_since_ = absl::InfiniteFuture();
  absl::Time refused_since_ = absl::InfiniteFuture();
  absl::Time last_refused_ = absl::InfiniteFuture();
  absl::Time idle_since_ = absl::InfiniteFuture();
  std::optional<absl::Time> leave_by_;
};

}  // namespace regatta
