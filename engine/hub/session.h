#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "common/base/file.h"
#include "common/job/plan.h"
#include "common/rpc/client.h"
#include "common/tensor/stream.h"
#include "engine/agent/daemon_link.h"
#include "engine/hub/round.h"
#include "engine/hub/tensors.h"
#include "engine/site/private_work.h"
#include "engine/site/site_log.h"
#include "regatta/v1/hub.grpc.pb.h"

namespace regatta {

// One job's tasks, for a caller that owns the loop:
//
//   while (session.Begin(limit)) { Fetch the model; take a step for each NextBatch; Commit; }
//
// A call to the coordinator is repeated while that cannot be reached, for as long as the job's
// `timeouts.stall`, and a few times if a transfer is damaged. Aborted always means that the task is
// no longer wanted.
//
// All that leaves a site for the coordinator passes here. So this is where its policy, its log and
// a job's privacy apply, to any kind of caller.
class HubSession {
 public:
  enum class Wanted { kModel, kShardState };
  using Receiver = std::function<absl::Status(const Layout&, const NextChunk&)>;

  explicit HubSession(DaemonLink& daemon)
      : daemon_(daemon), log_(daemon.config().log_path()), ledger_(daemon.config().ledger_path()) {}

  // Takes up the next task, if one comes within `limit`. It may give false sooner, after a task
  // that it has refused or done by itself. The other methods concern the task in hand.
  bool Begin(absl::Duration limit);
  // Whether the task has been neither committed, failed nor taken back.
  bool busy() const { return busy_ && !work_.canceller->cancelled(); }
  const DaemonLink::Work& work() const { return work_; }
  const v1::Assignment& assignment() const { return work_.assignment; }
  const v1::JobSpec& job() const { return work_.assignment.job(); }
  const Plan& plan() const { return *plan_; }
  const v1::Task& task() const { return work_.assignment.task(); }
  // Where this worker keeps the job's files, until the job is released.
  Path private_folder() const {
    return Path(daemon_.config().private_dir()) / assignment().job_id();
  }
  DaemonLink& daemon() const { return daemon_; }
  v1::HubService::Stub& stub() const { return *stub_; }

  // These two tell the daemon what the worker is doing, and that it is making progress.
  void Enter(std::string_view phase);
  void Tick(std::optional<double> progress = std::nullopt);
  // Ticks, and rests for that long. Aborted once the task has been taken back.
  absl::Status Rest(absl::Duration rest, std::optional<double> progress = std::nullopt);
  std::string_view phase() const { return phase_; }

  // Passes the wanted tensors to `take`. A repeated call to the coordinator calls `take` again, so
  // it must start afresh each time.
  absl::Status Fetch(Wanted wanted, const Receiver& take);
  // The job's script or module, once the site's policy has allowed it.
  absl::StatusOr<HostTensors> FetchFiles();
  // FailedPrecondition unless the worker's data fits the job's, and has not changed since it was
  // described.
  absl::Status CheckData(const v1::DataSummary& own);
  // Nothing at the end of the round. Under `balanced` it asks for leases.
  absl::StatusOr<std::optional<PlannedBatch>> NextBatch(Round& round);
  // `layout` may be empty. For a Train task, `global` is the model that it began with.
  absl::Status Commit(v1::TaskResult result, const Layout& layout = {},
                      const ChunkSource& source = nullptr, const TensorViews& global = {});
  // With `fatal`, the process exits once the daemon has been told.
  void Fail(v1::TaskFailure failure, bool fatal);

 private:
  // Deals with a task that the caller is not to see: one that the site refuses, or a step of a
  // masked sum. PermissionDenied gives the rule against the job.
  absl::Status Screen();
  absl::Status ApplyPolicy();
  absl::Status ApplyBudgets();
  absl::Status Download(v1::FetchRequest request, const Receiver& take);
  absl::Status Send(v1::TaskResult result, const Layout& layout, const ChunkSource& source);
  absl::Status Send(const PrivateWork::Outgoing& outgoing);
  absl::Status Retry(absl::Duration timeout,
                     const std::function<absl::Status(grpc::ClientContext&)>& attempt);

  DaemonLink& daemon_;
  SiteLog log_;
  StoredLedger ledger_;
  PrivateWork private_work_{ledger_};
  // Whether the site's log has the job, and whether the job's log has been told of a buffer that
  // differential privacy leaves out.
  bool logged_ = false;
  bool told_of_buffer_ = false;
  DaemonLink::Work work_;
  std::unique_ptr<Plan> plan_;
  bool busy_ = false;
  std::unique_ptr<v1::HubService::Stub> stub_;
  // A connection for tensors is slow to notice that its other end has gone. That may have happened
  // after any failure, so the next task then dials anew.
  bool upset_ = true;
  absl::Time ticked_;
  std::string_view phase_ = "starting";
  double progress_ = 0;
};

}  // namespace regatta
