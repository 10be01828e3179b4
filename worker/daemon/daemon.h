#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/base/process.h"
#include "common/rpc/metrics.h"
#include "engine/agent/agent.h"
#include "engine/agent/coordinator_link.h"
#include "engine/agent/heartbeat.h"
#include "regatta/internal/trainer.pb.h"
#include "worker/daemon/caller.h"
#include "worker/daemon/gpu_meter.h"
#include "worker/daemon/job_files.h"
#include "worker/daemon/trainer_process.h"

namespace regatta {

struct DaemonConfig {
  v1::WorkerInfo self;
  internal::TrainerConfig trainer;
  Agent::Settings agent;
  std::optional<Caller> caller = {};
};

// Keeps one device doing what the coordinator's latest assignment says: it starts a trainer or a
// script's host for each job, passes tasks on, and reports one that fails, dies or hangs. Its Agent
// makes the decisions.
class Daemon {
 public:
  explicit Daemon(DaemonConfig config);

  // Runs until the worker is dismissed, drained or idle for too long. Fails if its id is taken or
  // its token is refused. `proven` is the configured worker, with the result of its device's check.
  absl::Status Run(const v1::WorkerInfo& proven, StopSignals& signals);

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
  void Follow(const v1::AttendResponse& response, absl::Time now);
  void TendFiles(CoordinatorLink& link, absl::Time now);
  void DropTrainer(absl::Time now);
  // Logs and reports what the trainer has said.
  void PassOn(const TrainerProcess::News& news, CoordinatorLink& link);
  void TendTrainer(CoordinatorLink& link, absl::Time now);
  void Fail(CoordinatorLink& link, const v1::TaskFailure& failure);
  void TendHeartbeat(absl::Time now);
  absl::Status CheckStanding(const CoordinatorLink& link, absl::Time now);

  DaemonConfig config_;
  // A copy of the device that never changes, so other threads may read it.
  const v1::Device device_;
  const GpuMeter meter_;
  const JobFiles files_;
  absl::Time files_listed_ = absl::InfinitePast();
  Agent agent_;
  // The lighthouse's HOST:PORT. Empty until the coordinator has answered.
  std::string lighthouse_;
  std::unique_ptr<Heartbeat> heartbeat_;
  std::unique_ptr<TrainerProcess> trainer_;
  mutable Mutex mu_;
  Vitals vitals_ ABSL_GUARDED_BY(mu_);
};

}  // namespace regatta
