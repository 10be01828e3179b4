#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "engine/mesh/progress_tracker.h"
#include "tests/simulation/servers.h"

namespace regatta::simulation {

// A mesh's model is the sum of a mark for each sample trained on, so it shows one missed or
// repeated.
struct Snapshot {
  internal::TrackerState course;
  uint32_t model = 0;
};

// What passes between replicas, and what each version has meant.
struct Wire {
  // By term, attempt and rank.
  using Place = std::tuple<uint64_t, uint64_t, int>;
  std::map<Place, uint32_t> changes;
  std::map<Place, Snapshot> heals;
  // By job, generation and commits: the model, the round and the cursor.
  std::map<std::tuple<std::string, uint64_t, uint64_t>, std::tuple<uint32_t, uint64_t, uint64_t>>
      versions;
  std::map<std::string, int>& tally;
};

// A trainer of a mesh job, with the real ProgressTracker. It follows mesh.proto as RunReplica does.
class FakeReplica : public std::enable_shared_from_this<FakeReplica> {
 public:
  struct Host {
    EventLoop& loop;
    Process& process;
    Lighthouse& lighthouse;
    Wire& wire;
    std::string worker;
    uint64_t incarnation = 0;
    absl::Duration pace;
    // Makes a call to the coordinator for the task, and does what it returns with the answer.
    std::function<void(const v1::TaskRef&, const std::function<Action(Job&)>&)> call;
    std::function<std::optional<uint32_t>(Job&)> read_checkpoint;
  };

  explicit FakeReplica(Host host) : host_(std::move(host)) {}

  // Any earlier task ends, and the state stays.
  void Begin(const v1::Assignment& assignment);
  void End();
  void Heed(const v1::Assignment& assignment) {
    draining_ = assignment.draining();
    pausing_ = assignment.pausing();
  }
  // Connects, if it is not connected.
  void Tick();
  void Cut(absl::Duration notice);

 private:
  const v1::Attempt& attempt() const { return heard_.attempt(); }
  Wire::Place PlaceOf(int rank) const { return {request_.term(), attempt().number(), rank}; }
  void Send();
  void OnResponse(const v1::ReplicateResponse& response);
  // `action`, unless this trainer, task or attempt has ended by then.
  Action WhileOpen(Action action);
  void Poll(const std::function<bool()>& done);
  void Heal();
  void Load(const Snapshot& snapshot);
  void Work();
  void Vote(v1::Contribution part);
  void Commit(const v1::Verdict& verdict);
  void Record(bool checkpoint);
  void StoreForPause();
  // And then ends the task with `result`.
  static void SendUntilStored(const Host& host, const v1::RecordRequest& request,
                              const Upload& upload, const v1::TaskResult& result);
  void Leave();

  Host host_;
  std::optional<ProgressTracker> course_;
  uint32_t model_ = 0;
  std::optional<v1::Assignment> task_;
  bool draining_ = false;
  bool pausing_ = false;
  uint64_t stored_round_ = 0;
  v1::ReplicateRequest request_;
  Meshes::Stream stream_;
  std::shared_ptr<Connection> connection_;
  v1::ReplicateResponse heard_;
  // Rises when the task or the attempt ends.
  uint64_t turn_ = 0;
  int rank_ = 0;
  uint32_t sum_ = 0;
};

}  // namespace regatta::simulation
