#pragma once

#include <memory>
#include <string>

#include "engine/agent/agent.h"
#include "engine/hub/round.h"
#include "tests/simulation/replica_shell.h"

namespace regatta::simulation {

// A shell around the engine's Agent and Round, as the daemon and a session are. Its calls are lost,
// repeated, delayed and reordered, and its training only takes time.
class Worker {
 public:
  struct Surroundings {
    EventLoop& loop;
    Lighthouse& lighthouse;
    Coordinator& coordinator;
    FakeDisk& disk;
    const Weather& weather;
    Wire& wire;
  };

  Worker(Surroundings around, std::string id, absl::Duration pace)
      : around_(around), id_(std::move(id)), pace_(pace) {}

  const std::string& id() const { return id_; }
  void Start();
  void Kill();
  // Only a replica has state that outlasts its task.
  void KillTrainer();
  // Silently, and for a while.
  void Cut(bool from_lighthouse, bool from_coordinator, absl::Duration duration);

  Process process;

 private:
  void Tick();
  void Beat();
  void Attend();
  void Follow(const v1::Assignment& assignment);
  bool Wanted(const v1::TaskRef& ref) const;
  // Repeats a call for the current task until an answer arrives, which `call` makes and returns.
  void Call(const v1::TaskRef& ref, const std::function<Action(Job&)>& call);
  // Nothing if the latest round is damaged, which the job is told.
  std::optional<uint32_t> ReadLatest(Job& job);
  void Replicate();
  void DropReplica();
  void FailReplicateTask();
  void UsePrivateStates(const v1::Task& task);
  void Begin(const v1::Task& task);
  // Takes the round's batches, asking for leases as it wants them.
  void Train(const v1::Task& task, Round round);
  void Finish(const v1::Task& task, v1::TaskResult result);

  Surroundings around_;
  std::string id_;
  absl::Duration pace_;
  uint64_t incarnation_ = 0;
  Agent agent_{{}, {}};
  std::shared_ptr<Connection> session_;
  std::shared_ptr<Connection> heartbeat_;
  uint64_t stream_ = 0;
  std::shared_ptr<ReplicaShell> replica_;
  absl::Time lighthouse_cut_until_ = absl::InfinitePast();
  absl::Time coordinator_cut_until_ = absl::InfinitePast();
};

}  // namespace regatta::simulation
