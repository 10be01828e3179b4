#pragma once

#include <memory>
#include <optional>

#include "engine/mesh/replica.h"
#include "tests/simulation/fake_recorder.h"

namespace regatta::simulation {

// A trainer of a mesh job. It carries out the real Replica's actions on the event loop, as
// MeshSession does with threads and tensors, and decides nothing itself.
class ReplicaShell : public std::enable_shared_from_this<ReplicaShell> {
 public:
  explicit ReplicaShell(MeshHost host) : host_(std::move(host)) {}

  // Any earlier task ends, and the state stays.
  void Begin(const v1::Assignment& assignment);
  void End();
  void Heed(const v1::Assignment& assignment);
  // Connects, if it is not connected.
  void Tick();
  void Cut(absl::Duration notice);

 private:
  // What it is in the midst of. The last two are given up as soon as the attempt is over.
  enum class Activity { kNone, kWaiting, kFetching, kEnding, kHealing, kWorking };

  // What lasts for one task.
  struct Session {
    v1::Task task;
    Replica replica;
    std::shared_ptr<FakeRecorder> recorder;
    // It is sent again on each new connection.
    std::optional<v1::ReplicateRequest> sent = std::nullopt;
    Activity activity = Activity::kNone;
    uint64_t group = 0;
    std::optional<Wire::Place> offer = std::nullopt;
    Replica::Work work = {};
    v1::Contribution part = {};
    // The model as it was gathered from the shards.
    std::optional<uint32_t> spool = std::nullopt;
    // The last attempt that it voted for, and the commits that this started from.
    uint64_t voted_for = 0;
    uint64_t voted_on = 0;
    // Whether it has loaded a state since then.
    bool loaded = false;
    // The last attempts that it failed at, and that ended.
    uint64_t failed = 0;
    uint64_t ended = 0;
  };

  Replica& replica() const { return session_->replica; }
  const v1::Attempt& attempt() const { return replica().attempt(); }
  Replica::Conditions conditions() const;
  Wire::Place PlaceOf(int rank) const;

  // Carries out actions until one takes time.
  void Advance();
  // The response or the conditions have changed.
  void Wake();
  void OnResponse(const v1::ReplicateResponse& response);
  void Transmit();
  void CheckVote(const v1::Vote& vote);

  // `action`, unless the present activity has ended by then.
  Action Guarded(Action action);
  void After(absl::Duration delay, Action action);
  void Poll(const std::function<bool()>& done);

  void Do(const Replica::Wait& wait);
  void Do(const Replica::Send& send);
  void Do(const Replica::JoinGroup& join);
  void Do(const Replica::OfferState& offer);
  void Do(const Replica::LoadState& load);
  void Do(const Replica::Rewind& rewind);
  void Do(const Replica::Work& work);
  void Do(const Replica::Exchange& exchange);
  void Do(const Replica::Apply& apply);
  void Do(const Replica::Drop& drop);
  void Do(const Replica::Report& report);
  void Do(const Replica::Store& store);
  void Do(const Replica::End& end);

  void Load(const Snapshot& snapshot);
  void Evaluate();
  void Train();
  void Commit();
  void Abort(const char* cause);
  void EndAttempt();
  void WithdrawOffer();

  MeshHost host_;
  bool draining_ = false;
  bool pausing_ = false;
  std::unique_ptr<Session> session_;
  // Between tasks: the version that `model_` is of, or null.
  std::unique_ptr<ProgressTracker> held_;
  // Rises whenever an activity ends.
  uint64_t turn_ = 0;
  Meshes::Stream stream_;
  std::shared_ptr<Connection> connection_;

  // The committed model, what has been trained on top of it, and the last exchange's result.
  uint32_t model_ = 0;
  uint32_t change_ = 0;
  uint32_t sum_ = 0;
  // When the share in hand is trained.
  absl::Time trained_at_;
};

}  // namespace regatta::simulation
