#include "coordinator/service/server.h"

#include <thread>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/process.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/rpc/client.h"
#include "coordinator/service/cluster_metrics.h"
#include "coordinator/service/hub_service.h"
#include "coordinator/service/status_page.h"
#include "coordinator/service/user_service.h"
#include "lighthouse/service.h"

namespace regatta {
namespace {

// Passes the lighthouse's views to the cluster, reconnecting as often as it takes.
void WatchLighthouse(const std::string& address, const std::shared_ptr<grpc::Channel>& channel,
                     ClusterRunner& runner, Canceller& canceller) {
  const auto stub = v1::LighthouseService::NewStub(channel);
  bool warned = false;
  do {
    Canceller::Call call(canceller);
    const auto reader = stub->WatchView(call.context(), {});
    for (v1::WatchViewResponse response; reader->Read(&response);) {
      if (std::exchange(warned, false)) LogInfo("the lighthouse at ", address, " answers");
      runner.Update([&](Cluster& cluster, absl::Time) { cluster.OnView(response.view()); });
    }
    const grpc::Status status = reader->Finish();
    runner.Update([](Cluster& cluster, absl::Time) { cluster.OnLighthouseLost(); });
    if (!canceller.cancelled() && !std::exchange(warned, true)) {
      LogWarning("the lighthouse at ", address, " does not answer (",
                 ExplainFailure(FromGrpc(status)), "); retrying");
    }
  } while (canceller.Pause(kRetryPause));
}

class RunningServer final : public Server {
 public:
  RunningServer(std::unique_ptr<Store> store, std::unique_ptr<Guard> guard,
                const ServerOptions& options)
      : store_(std::move(store)),
        audit_(store_->catalog()),
        guard_(std::move(guard)),
        runner_(*store_),
        hub_(runner_, *guard_, options.lighthouse),
        users_(runner_, *guard_, audit_, options.ports.OwnerOnly() ? UserName() : ""),
        page_(runner_) {
    guard_->OnRefusal([this](auto caller, auto method, auto why) {
      audit_.RecordRefusal(caller, method, "", why);
    });
    if (options.lighthouse.empty()) lighthouse_.emplace(options.heartbeat_timeout, *guard_);
  }

  ~RunningServer() override {
    watching_.Cancel();
    if (watcher_.joinable()) watcher_.join();
    if (lighthouse_) lighthouse_->Stop();
    BeginShutdown();
    runner_.Interrupt();
    listeners_.reset();
  }

  absl::Status Serve(const ServerOptions& options) {
    ASSIGN_OR_RETURN(std::vector<Catalog::StoredJob> jobs, store_->catalog().LoadJobs());
    ASSIGN_OR_RETURN(const std::vector<std::string> deleted, store_->catalog().DeletedJobs());
    runner_.Update([&](Cluster& cluster, absl::Time) {
      for (const std::string& id : deleted) cluster.AddDeleted(id);
      for (Catalog::StoredJob& job : jobs) {
        // A record of state format 1 has no quorum key. The new key is stored before any task goes
        // out.
        if (job.record.quorum_key().empty()) job.record.set_quorum_key(NewToken());
        if (job.damaged) {
          cluster.AddDamaged(job.record.id());
        } else {
          cluster.AddJob(std::move(job.record), std::move(job.progress));
        }
      }
    });
    std::vector<grpc::Service*> services;
    if (lighthouse_) services = lighthouse_->services();
    services.insert(services.end(), {&hub_, &users_});
    const Probes probes{.ready = [this] { return Ready(); },
                        .collect = [this](Metrics& metrics) { Collect(metrics); },
                        .page = [this](const std::string& path) { return page_.Get(path); }};
    ASSIGN_OR_RETURN(listeners_, Listeners::Start(options.ports, services, probes, *guard_));
    watcher_ = std::thread(WatchLighthouse, lighthouse_ ? address() : options.lighthouse,
                           lighthouse_ ? listeners_->DialWithin() : Dial(options.lighthouse),
                           std::ref(runner_), std::ref(watching_));
    return absl::OkStatus();
  }

  std::string address() const override { return listeners_->LocalAddress(); }

  void BeginShutdown() override {
    runner_.Update([](Cluster& cluster, absl::Time now) { cluster.BeginShutdown(now); });
  }

  bool Quiet() override {
    return runner_.Read([](const Cluster& cluster, absl::Time now) { return cluster.Quiet(now); });
  }

  std::vector<v1::JobRelease> Releases(const std::string& worker_id,
                                       const std::string& job_id) override {
    return runner_.Read(
        [&](const Cluster& cluster, absl::Time) { return cluster.Releases(worker_id, {job_id}); });
  }

  std::string DataDigest(const std::string& job_id) override {
    const auto rounds = store_->catalog().KeptRounds(job_id);
    if (!rounds.ok() || rounds->empty()) return "";
    return Sha256Hex(rounds->front().data().SerializeAsString() +
                     absl::StrJoin(rounds->front().fingerprints(), " "));
  }

 private:
  absl::Status Ready() {
    RETURN_IF_ERROR(store_->CheckInPlace());
    return runner_.Read([](const Cluster& cluster, absl::Time) {
      return cluster.lighthouse_reachable()
                 ? absl::OkStatus()
                 : absl::UnavailableError("the lighthouse does not answer");
    });
  }

  void Collect(Metrics& metrics) {
    const auto take_census = [](const Cluster& cluster, absl::Time now) {
      return Census{cluster.CountJobs(), cluster.ListJobs(/*active_only=*/true, now),
                    cluster.ListWorkers()};
    };
    AddClusterMetrics(runner_.Read(take_census), absl::Now(), metrics);
    std::error_code failed;
    if (const auto disk = std::filesystem::space(store_->folder(), failed); !failed) {
      metrics.Add("regatta_state_disk_free_bytes", "Room on the state folder's disk.",
                  disk.available);
      metrics.Add("regatta_state_disk_size_bytes", "The size of that disk.", disk.capacity);
    }
    page_.Collect(metrics);
    hub_.Collect(metrics);
    if (lighthouse_) lighthouse_->Collect(metrics);
  }

  std::unique_ptr<Store> store_;
  Audit audit_;
  std::unique_ptr<Guard> guard_;
  ClusterRunner runner_;
  HubService hub_;
  UserService users_;
  StatusPage page_;
  std::optional<LighthouseService> lighthouse_;
  std::unique_ptr<Listeners> listeners_;
  Canceller watching_;
  std::thread watcher_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(ServerOptions options) {
  if (!options.lighthouse.empty()) {
    Credentials own = options.ports.credentials;
    own.token_file = options.lighthouse_token_file;
    ASSIGN_OR_RETURN(own, own.Resolve());
    RETURN_IF_ERROR(DialAs(own));
  } else if (!options.lighthouse_token_file.empty()) {
    return absl::InvalidArgumentError("--lighthouse-token-file needs --lighthouse.");
  }
  ASSIGN_OR_RETURN(options.ports, options.ports.Resolve());
  options.ports.carries_tensors = true;
  ASSIGN_OR_RETURN(std::unique_ptr<Guard> guard, Guard::Open(options.ports.credentials.token_file));
  RETURN_IF_ERROR(options.lighthouse.empty()
                      ? CheckHeartbeatTimeout(options.heartbeat_timeout)
                      : ParseAddress("--lighthouse", options.lighthouse).status());
  ASSIGN_OR_RETURN(std::unique_ptr<Store> store, Store::Open(options.state_dir));
  auto server = std::make_unique<RunningServer>(std::move(store), std::move(guard), options);
  RETURN_IF_ERROR(server->Serve(options));
  return server;
}

}  // namespace regatta
