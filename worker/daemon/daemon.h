#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/base/process.h"
#include "common/rpc/metrics.h"
#include "regatta/internal/trainer.pb.h"
#include "worker/daemon/coordinator_link.h"
#include "worker/daemon/gpu_meter.h"
#include "worker/daemon/heartbeat.h"
#include "worker/daemon/job_files.h"
#include "worker/daemon/trainer_process.h"

namespace regatta {

struct DaemonConfig {
  v1::WorkerInfo self;
  internal::TrainerConfig trainer;
  // How long a task may go on after SIGTERM.
  absl::Duration grace;
  absl::Duration exit_when_idle;
};

// Keeps one device doing what the coordinator's latest assignment says: it starts a trainer for
// each job, passes tasks on, and reports a trainer that fails, dies or hangs.
class Daemon {
 public:
  explicit Daemon(DaemonConfig config);

  // Until it is dismissed, drained or idle for too long. An error if its id is taken, or its token
  // refused. `proven` is the configured device, with the verdict on its tuned path.
  absl::Status Run(const v1::Device& proven, StopSignals& signals);

  // These two may be called from any thread.
  absl::Status Ready() const;
  void Collect(Metrics& metrics) const;

 private:
  struct Vitals {
    absl::Status ready = absl::UnavailableError("starting");
    bool busy = false;
    uint64_t trainer_starts = 0;
    uint64_t task_failures = 0;
  };

  void Sleep(const StopSignals& signals, const CoordinatorLink& link) const;
  void Follow(const v1::AttendResponse& response);
  void TendFiles(CoordinatorLink& link, absl::Time now);
  // Whether it has been out of touch with the cluster for the job's `timeouts.stall`.
  bool Abandoned(bool connected, absl::Time now);
  void TendTrainer(CoordinatorLink& link, absl::Time now);
  void Fail(CoordinatorLink& link, const v1::TaskFailure& failure);
  // Whether there is a task that has not failed here.
  bool HasWork() const;
  v1::Member Describe() const;
  absl::Status CheckStanding(const CoordinatorLink& link, absl::Time now);
  // Why to exit now; empty to go on.
  std::string_view ReasonToExit(bool connected, absl::Time now);

  DaemonConfig config_;
  // For other threads to read.
  const v1::Device device_;
  const GpuMeter meter_;
  const JobFiles files_;
  absl::Time files_listed_ = absl::InfinitePast();
  v1::Assignment assignment_;
  // Of the last task that the trainer was given.
  uint64_t trainer_generation_id_ = 0;
  absl::Time cut_off_since_ = absl::InfiniteFuture();
  v1::TaskRef failed_task_;
  // A trainer's death can end a mesh's generation, and take this task away, before it is noticed.
  v1::TaskRef last_replica_task_;
  std::unique_ptr<Heartbeat> heartbeat_;
  absl::Duration heartbeat_timeout_ = absl::InfiniteDuration();
  std::unique_ptr<TrainerProcess> trainer_;
  bool was_accepted_ = false;
  absl::Time refused_since_ = absl::InfiniteFuture();
  absl::Time idle_since_ = absl::InfiniteFuture();
  // Set by SIGTERM.
  std::optional<absl::Time> leave_by_;
  mutable Mutex mu_;
  Vitals vitals_ ABSL_GUARDED_BY(mu_);
};

}  // namespace regatta
