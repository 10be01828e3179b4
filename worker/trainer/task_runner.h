#pragma once

#include <memory>
#include <optional>

#include "regatta/v1/hub.grpc.pb.h"
#include "worker/data/dataset.h"
#include "worker/mesh/beacon.h"
#include "worker/personalized/client.h"
#include "worker/strategies/hub_rounds.h"
#include "worker/strategies/replica_state.h"
#include "worker/trainer/daemon_link.h"
#include "worker/trainer/hub_client.h"
#include "worker/training/loops.h"
#include "worker/training/workload.h"

namespace regatta {

// Does one job's tasks, keeping its data, model and last fetched weights between them.
class TaskRunner {
 public:
  explicit TaskRunner(DaemonLink& daemon);

  // FailedPrecondition: trying again here is useless. Aborted: the task is no longer wanted.
  // LibTorch's exceptions pass through.
  absl::Status Run(const DaemonLink::Work& work);

  // Whether Run's failure was for want of something that may soon be back.
  bool IsShortage(const absl::Status& failure) const;
  // If it failed because its private state is lost: the earlier ones that it still has.
  std::vector<uint32_t> IntactPrivateStates() const;

 private:
  absl::Status Do(const DaemonLink::Work& work);
  absl::Status LoadData(const v1::Assignment& assignment, HubClient& hub);
  absl::Status BuildLearner(const v1::Assignment& assignment);
  // The file that checkpoints pass through. Empty if the job can hold one in memory.
  absl::StatusOr<Path> SpoolFor(const v1::JobSpec& spec) const;

  absl::Status LoadModel(const v1::Assignment& assignment, HubClient& hub);
  LoopControl ControlFor(std::string_view phase, const Canceller& canceller);
  void Enter(std::string_view phase);

  absl::Status Initialize(const v1::Assignment& assignment, HubClient& hub);
  absl::Status TrainShard(const DaemonLink::Work& work, HubClient& hub);
  absl::Status ScoreClients(const DaemonLink::Work& work, HubClient& hub);
  absl::Status EvaluateRange(const DaemonLink::Work& work, HubClient& hub);
  absl::Status Replicate(const DaemonLink::Work& work, HubClient& hub);

  DaemonLink& daemon_;
  std::unique_ptr<v1::HubService::Stub> stub_;
  // The task before this one.
  v1::TaskRef last_task_;
  bool last_task_ended_ = true;
  // When a call to the coordinator last began or moved a chunk.
  absl::Time ticked_;
  std::string_view phase_;
  double progress_ = 0;
  Workload workload_;
  // The slot that the data was loaded for.
  std::optional<uint32_t> data_slot_;
  std::unique_ptr<Learner> learner_;
  // The job's DataSummary that it was built for.
  std::string learner_data_;
  // One of the three goes with the learner.
  std::unique_ptr<HubRounds> rounds_;
  std::unique_ptr<ReplicaState> replica_;
  std::unique_ptr<Client> client_;
  std::unique_ptr<Beacon> beacon_;
  State global_;
  std::optional<uint32_t> global_digest_;
};

}  // namespace regatta
