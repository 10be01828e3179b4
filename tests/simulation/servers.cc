#include "tests/simulation/servers.h"

#include "absl/strings/str_join.h"
#include "tests/lighthouse/response.h"

namespace regatta::simulation {

void Lighthouse::Start() {
  Boot(process);
  membership_ = std::make_unique<Membership>(loop_.random().Next(), kTimeout, loop_.now());
  meshes_ = std::make_unique<Meshes>(*membership_);
  listeners_.clear();
  watcher_.reset();
  quorums_.clear();
  loop_.Every(kTick, process, [this] { Update([&](Membership& m) { m.Tick(loop_.now()); }); });
}

void Lighthouse::Watch(std::shared_ptr<Connection> connection,
                       std::function<void(const v1::View&)> on_view) {
  watcher_ = std::move(connection);
  on_view_ = std::move(on_view);
  sent_ = 0;
  Update([](Membership&) {});
}

void Lighthouse::Update(const std::function<void(Membership&)>& change) {
  change(*membership_);
  meshes_->Tick(loop_.now());
  Respond();
  if (!process.up) return;
  if (std::exchange(sent_, membership_->revision()) == membership_->revision()) return;
  const v1::View view = membership_->View();
  Check(view);
  if (watcher_ != nullptr) watcher_->ToClient([on_view = on_view_, view] { on_view(view); });
}

void Lighthouse::Hear(const Meshes::Stream& stream, const v1::ReplicateRequest& request,
                      const std::shared_ptr<Connection>& connection,
                      const OnResponse& on_response) {
  listeners_.try_emplace(stream.number, stream, connection, on_response);
  Update([&](Membership&) {
    const absl::Status heard = meshes_->Hear(stream, request, loop_.now());
    Require(heard.ok() || absl::IsAborted(heard), "a replica's request is well formed");
  });
}

void Lighthouse::Hangup(const Meshes::Stream& stream) {
  listeners_.erase(stream.number);
  Update([&](Membership&) { meshes_->Disconnect(stream, loop_.now()); });
}

void Lighthouse::Respond() {
  const std::set<std::string> changed = meshes_->TakeChanged();
  for (auto& [number, listener] : listeners_) {
    const uint64_t revision = meshes_->Revision(listener.stream);
    if (listener.revision == revision) continue;
    Require(!listener.revision || changed.contains(listener.stream.quorum), "no change is silent");
    listener.revision = revision;
    const v1::ReplicateResponse response =
        ResponseTo(*meshes_, listener.stream, membership_->timeout());
    listener.connection->ToClient(
        [deliver = listener.on_response, response] { deliver(response); });
    const uint64_t verdict = response.verdict().attempt();
    if (std::exchange(listener.verdict, verdict) != verdict && crash_ &&
        response.verdict().contributions_size() > 1) {
      std::exchange(crash_, nullptr)();
      return;
    }
  }
}

void Lighthouse::Check(const v1::View& view) {
  for (const v1::Quorum& quorum : view.quorums()) {
    std::vector<std::string> claimants;
    for (const v1::Member& member : view.members()) {
      Require(member.claim().key().empty(), "no view shows a key");
      const bool intruder = member.id() == kIntruder;
      if (member.claim().job_id() != quorum.job_id() ||
          intruder != (quorum.key_digest() != KeyDigest(kQuorumKey)))
        continue;
      Require(member.claim().generation() <= quorum.generation(),
              "a quorum has the top generation");
      if (member.claim().generation() == quorum.generation() &&
          member.claim().generation_id() == quorum.generation_id())
        claimants.push_back(member.id());
    }
    const std::string members = absl::StrJoin(quorum.members(), ",");
    // Where two generations have one number, a claim of either displaces those of the other.
    Require(std::ranges::includes(claimants, quorum.members()),
            "a quorum has only its generation's live claimants");
    const auto id = std::tuple(quorum.job_id(), quorum.generation(), quorum.counter());
    Require(quorums_.try_emplace(id, members).first->second == members,
            "a quorum id has one meaning");
  }
}

void Coordinator::Start() {
  Boot(process);
  cluster_ = std::make_unique<Cluster>(loop_.random().Next());
  sessions_.clear();
  disk_queue_.clear();
  Update([&](Cluster& cluster) {
    for (const auto& [id, job] : disk_.jobs) {
      cluster.AddJob(job.record,
                     job.rounds.empty() ? std::nullopt : std::optional(job.rounds.back().progress));
    }
  });
  loop_.Every(kTick, process, [this] {
    const bool lost = watch_ == nullptr || !watch_->open();
    Update([&](Cluster& cluster) {
      if (lost) cluster.OnLighthouseLost();
    });
    if (!lost) return;
    watch_ = std::make_shared<Connection>(loop_, process, lighthouse_.process);
    watch_->ToServer([this, connection = watch_] {
      // A stream's views all arrive before the next stream's, as one thread reads both.
      lighthouse_.Watch(connection, [this, own = connection.get()](const v1::View& view) {
        if (own == watch_.get()) Update([&](Cluster& cluster) { cluster.OnView(view); });
      });
    });
  });
}

void Coordinator::CutLighthouse() {
  if (watch_ != nullptr) watch_->Close({});
}

void Coordinator::Update(const std::function<void(Cluster&)>& change) {
  change(*cluster_);
  // As the runner does under load. Its tick comes soon enough.
  if (++updates_ % 3 == 0 && cluster_->MaySettleLater()) return;
  Cluster::Effects effects = cluster_->Settle(loop_.now());
  for (DiskOp& op : effects.disk_ops) {
    if (std::holds_alternative<AppendLog>(op.action)) continue;
    const std::string id = op.job_id;
    disk_queue_[id].push_back(std::move(op));
    if (disk_queue_[id].size() == 1) RunDisk(id);
  }
  for (const uint64_t incarnation : effects.reassigned) Announce(incarnation);
  Check();
}

void Coordinator::UpdateJob(const std::string& id, const std::function<void(Job&)>& change) {
  Update([&](Cluster& cluster) { change(**cluster.FindJob(id)); });
}

// The write and the news of it are two events, so a crash can fall before, between or after them.
void Coordinator::RunDisk(const std::string& job_id) {
  loop_.After(loop_.Within(absl::Milliseconds(80)), process, [this, job_id] {
    const DiskResult result = disk_.Execute(disk_queue_[job_id].front());
    loop_.After(loop_.Within(absl::Milliseconds(40)), process, [this, job_id, result] {
      const DiskOp op = std::move(disk_queue_[job_id].front());
      disk_queue_[job_id].pop_front();
      if (!disk_queue_[job_id].empty()) RunDisk(job_id);
      Update([&](Cluster& cluster) { cluster.OnDiskDone(op, result, loop_.now()); });
    });
  });
}

void Coordinator::Attend(const v1::AttendRequest& request,
                         const std::shared_ptr<Connection>& connection,
                         OnAssignment on_assignment) {
  const uint64_t incarnation = request.worker().incarnation();
  sessions_[incarnation] = {connection, std::move(on_assignment)};
  Update([&](Cluster& cluster) { Require(cluster.Attach(request).ok(), "a worker is admitted"); });
  Announce(incarnation);
}

void Coordinator::Announce(uint64_t incarnation) {
  const std::optional<v1::Assignment> assignment = cluster_->AssignmentOf(incarnation);
  if (!assignment) return;
  if (assignment->has_task()) {
    const v1::TaskRef& ref = assignment->task().ref();
    Require(ref.generation() <= disk_.jobs[ref.job_id()].record.generation(),
            "no task goes out before its generation is stored");
    const auto key = std::tuple(ref.job_id(), ref.generation_id(), ref.number());
    Require(tasks_.try_emplace(key, incarnation).first->second == incarnation,
            "a TaskRef is never reused");
  }
  const Session& session = sessions_[incarnation];
  if (const auto connection = session.connection.lock()) {
    connection->ToClient([deliver = session.on_assignment, sent = *assignment] { deliver(sent); });
  }
}

void Coordinator::Check() {
  std::set<std::string> seated;
  for (const auto& [id, stored] : disk_.jobs) {
    const Job& job = **cluster_->FindJob(id);
    Require(job.running() || job.roster().size() == 0, "only a running job has workers");
    for (const auto& [slot, member] : job.roster().members()) {
      Require(seated.insert(member.id).second, "a worker id sits in one slot of one job");
    }
    if (!disk_queue_[id].empty()) continue;
    Require(
        job.progress().has_value() == !stored.rounds.empty() &&
            (!job.progress() || job.progress()->digest() == stored.rounds.back().progress.digest()),
        "the round that users see is the stored one");
    // The coordinator does not see a mesh at work.
    const bool idle = !job.plan().mesh || job.roster().size() < job.spec().workers().min();
    if ((job.running() || job.queued()) && job.quiet() && idle) {
      Require(!cluster_->GetJob(id, loop_.now())->status().waiting_for().empty(),
              "no wait is silent");
    }
  }
}

}  // namespace regatta::simulation
