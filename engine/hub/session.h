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
#include "regatta/v1/hub.grpc.pb.h"

namespace regatta {

// One job's tasks, for a caller that owns the loop:
//
//   while (session.Begin(limit)) { Fetch the model; take a step for each NextBatch; Commit; }
//
// A call to the coordinator is repeated while that cannot be reached, for as long as the job's
// `timeouts.stall`, and a few times if a transfer is damaged. Aborted always means that the task is
// no longer wanted.
class HubSession {
 public:
  enum class Wanted { kModel, kFiles, kShardState };
  using Receiver = std::function<absl::Status(const Layout&, const NextChunk&)>;

  explicit HubSession(DaemonLink& daemon) : daemon_(daemon) {}

  // Takes up the next task, if one comes within `limit`. The rest are for the task in hand.
  bool Begin(absl::Duration limit);
  // Whether it has been neither committed, failed nor taken back.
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

  // These two tell the daemon what the worker is doing, and that it gets on.
  void Enter(std::string_view phase);
  void Tick(std::optional<double> progress = std::nullopt);
  // Ticks, and rests for that long. Aborted once the task has been taken back.
  absl::Status Rest(absl::Duration rest, std::optional<double> progress = std::nullopt);
  std::string_view phase() const { return phase_; }

  // `take` starts afresh each time that it is called.
  absl::Status Fetch(Wanted wanted, const Receiver& take);
  // Nothing at the end of the round. Under `balanced` it asks for leases.
  absl::StatusOr<std::optional<PlannedBatch>> NextBatch(Round& round);
  // `layout` may be empty.
  absl::Status Commit(v1::TaskResult result, const Layout& layout = {},
                      const ChunkSource& source = nullptr);
  // With `fatal`, the process exits once the daemon has been told.
  void Fail(v1::TaskFailure failure, bool fatal);

 private:
  absl::Status Retry(absl::Duration timeout,
                     const std::function<absl::Status(grpc::ClientContext&)>& attempt);

  DaemonLink& daemon_;
  DaemonLink::Work work_;
  std::unique_ptr<Plan> plan_;
  bool busy_ = false;
  std::unique_ptr<v1::HubService::Stub> stub_;
  // A connection for tensors is slow to notice that its other end has gone, as it may have after
  // any upset. The next task then dials anew.
  bool upset_ = true;
  absl::Time ticked_;
  std::string_view phase_ = "starting";
  double progress_ = 0;
};

}  // namespace regatta
