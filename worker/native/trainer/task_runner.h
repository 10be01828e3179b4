#pragma once

#include <map>
#include <memory>
#include <optional>

#include "engine/hub/session.h"
#include "engine/mesh/mesh_task.h"
#include "worker/native/data/dataset.h"
#include "worker/native/personalized/client.h"
#include "worker/native/strategies/hub_rounds.h"
#include "worker/native/strategies/native_replica.h"
#include "worker/native/training/loops.h"
#include "worker/native/training/workload.h"

namespace regatta {

// Does one job's tasks, keeping its data, model and last fetched weights between them.
class TaskRunner {
 public:
  explicit TaskRunner(HubSession& session) : session_(session) {}

  // Does the session's task. FailedPrecondition: trying again here is useless. Aborted: the task is
  // no longer wanted. LibTorch's exceptions pass through.
  absl::Status Run();

  // Whether Run's failure was for want of something that may soon be back.
  bool IsShortage(const absl::Status& failure) const;
  // If Run failed because the private state is lost: the names of the earlier states that this
  // worker still has.
  std::vector<uint32_t> IntactPrivateStates() const;

 private:
  const internal::TrainerConfig& config() const { return session_.daemon().config(); }
  absl::Status LoadData();
  absl::Status BuildLearner();

  absl::Status LoadModel();
  LoopControl ControlFor(std::string_view phase);

  SampleSource& SourceOfShard(uint32_t shard);

  absl::Status Initialize();
  absl::Status TrainShard();
  absl::Status ScoreClients();
  absl::Status EvaluateRange();
  absl::Status Replicate();

  HubSession& session_;
  Workload workload_;
  // The slot that the data was loaded for.
  std::optional<uint32_t> data_slot_;
  std::unique_ptr<Learner> learner_;
  // The job's serialised DataSummary that the learner was built for.
  std::string learner_data_;
  // The learner goes with one of these three, according to the job's strategy.
  std::unique_ptr<HubRounds> rounds_;
  std::unique_ptr<NativeReplica> replica_;
  std::unique_ptr<Client> client_;
  // These last from round to round, so that an epoch is shuffled only once.
  std::optional<ShardSplit> split_;
  std::map<uint32_t, SampleSource> sources_;
  MeshTask::Memory mesh_;
  State global_;
  std::optional<uint32_t> global_digest_;
};

}  // namespace regatta
