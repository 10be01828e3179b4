// The real Membership and Cluster, in simulated processes that do what the gRPC shells do.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <set>

#include "coordinator/core/cluster.h"
#include "lighthouse/meshes.h"
#include "tests/simulation/event_loop.h"
#include "tests/simulation/fake_disk.h"

namespace regatta::simulation {

inline constexpr absl::Duration kTimeout = absl::Seconds(1);
inline constexpr absl::Duration kTick = absl::Milliseconds(200);

inline constexpr const char* kQuorumKey = "key";
// A member that claims jobs which it was never given.
inline constexpr const char* kIntruder = "intruder";

class Lighthouse {
 public:
  explicit Lighthouse(EventLoop& loop) : loop_(loop) {}

  void Start();
  // Gives the connection's number.
  uint64_t Accept() { return ++streams_; }
  void Watch(std::shared_ptr<Connection> connection, std::function<void(const v1::View&)> on_view);
  // Applies `change`, checks the view, and sends it and the replicas' responses if they changed.
  void Update(const std::function<void(Membership&)>& change);

  using OnResponse = std::function<void(const v1::ReplicateResponse&)>;
  void Hear(const Meshes::Stream& stream, const v1::ReplicateRequest& request,
            const std::shared_ptr<Connection>& connection, const OnResponse& on_response);
  void Hangup(const Meshes::Stream& stream);
  // Has `crash` called at the next verdict for several replicas, once just one has been sent it.
  void CrashAmidVerdict(Action crash) { crash_ = std::move(crash); }

  Process process;

 private:
  struct Listener {
    Meshes::Stream stream;
    std::shared_ptr<Connection> connection;
    OnResponse on_response;
    std::optional<uint64_t> revision = std::nullopt;
    uint64_t verdict = 0;
  };

  void Respond();
  void Check(const v1::View& view);

  EventLoop& loop_;
  std::unique_ptr<Membership> membership_;
  std::unique_ptr<Meshes> meshes_;
  // By stream number.
  std::map<uint64_t, Listener> listeners_;
  Action crash_;
  uint64_t streams_ = 0;
  uint64_t sent_ = 0;
  std::shared_ptr<Connection> watcher_;
  std::function<void(const v1::View&)> on_view_;
  // In this life: the members of each (job, generation, counter).
  std::map<std::tuple<std::string, uint64_t, uint64_t>, std::string> quorums_;
};

class Coordinator {
 public:
  using OnAssignment = std::function<void(const v1::Assignment&)>;

  Coordinator(EventLoop& loop, Lighthouse& lighthouse, FakeDisk& disk)
      : loop_(loop), lighthouse_(lighthouse), disk_(disk) {}

  void Start();
  // Applies `change`, carries out the effects, and checks the invariants.
  void Update(const std::function<void(Cluster&)>& change);
  void UpdateJob(const std::string& id, const std::function<void(Job&)>& change);
  void Attend(const v1::AttendRequest& request, const std::shared_ptr<Connection>& connection,
              OnAssignment on_assignment);
  void CutLighthouse();
  const Cluster& cluster() const { return *cluster_; }

  Process process;

 private:
  struct Session {
    std::weak_ptr<Connection> connection;
    OnAssignment on_assignment;
  };

  void Announce(uint64_t incarnation);
  void RunDisk(const std::string& job_id);
  void Check();

  EventLoop& loop_;
  Lighthouse& lighthouse_;
  FakeDisk& disk_;
  std::unique_ptr<Cluster> cluster_;
  std::shared_ptr<Connection> watch_;
  std::map<uint64_t, Session> sessions_;
  uint64_t updates_ = 0;
  // By job. The first one is running.
  std::map<std::string, std::deque<DiskOp>> disk_queue_;
  // Over all lives: the incarnation that each (job, generation id, number) went to.
  std::map<std::tuple<std::string, uint64_t, uint64_t>, uint64_t> tasks_;
};

}  // namespace regatta::simulation
