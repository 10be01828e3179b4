#include "lighthouse/meshes.h"

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr size_t kMaxRequestBytes = 64 << 10;
// How long a mesh waits for live workers to ask for an attempt, in heartbeat timeouts. A live
// worker's trainer should ask well within that time.
constexpr int kJoinTimeouts = 2;

absl::Status TermIsOver() { return absl::AbortedError("the term is over."); }

}  // namespace

const Mesh* Meshes::Find(const std::string& name, uint64_t term) const {
  const auto mesh = meshes_.find(name);
  return mesh != meshes_.end() && mesh->second.term() == term ? &mesh->second : nullptr;
}

absl::Status Meshes::Hear(const Stream& stream, const v1::ReplicateRequest& request,
                          absl::Time now) {
  RETURN_IF_ERROR(CheckId(stream.worker));
  if (request.ByteSizeLong() > kMaxRequestBytes ||
      QuorumName(request.job_id(), request.quorum_key()) != stream.quorum ||
      request.term() != stream.term || request.replica().worker() != stream.worker) {
    return absl::InvalidArgumentError(
        "a stream carries one replica's requests, of 64 KiB at most.");
  }
  const Membership::JobQuorum* quorum = membership_.FindQuorum(stream.quorum);
  if (quorum == nullptr || quorum->term != stream.term) return TermIsOver();
  const auto member = quorum->members.find(stream.worker);
  if (member != quorum->members.end() && member->second != request.replica().incarnation()) {
    return absl::AbortedError("another incarnation is alive under its id.");
  }
  const auto [entry, made] = meshes_.try_emplace(stream.quorum, stream.term);
  if (made) changed_.insert(stream.quorum);
  Mesh& mesh = entry->second;
  const uint64_t seen = mesh.revision();
  if (mesh.Hear(request, stream.number) || mesh.revision() != seen)
    Decide(stream.quorum, seen, now);
  return absl::OkStatus();
}

void Meshes::Disconnect(const Stream& stream, absl::Time now) {
  if (Find(stream.quorum, stream.term) == nullptr) return;
  Mesh& mesh = meshes_.at(stream.quorum);
  const uint64_t seen = mesh.revision();
  mesh.Disconnect(stream.worker, stream.number);
  if (mesh.eager() || mesh.revision() != seen) Decide(stream.quorum, seen, now);
}

absl::StatusOr<v1::ShareResponse> Meshes::Share(const v1::ShareRequest& request) {
  const std::string name = QuorumName(request.job_id(), request.quorum_key());
  if (Find(name, request.term()) == nullptr) return TermIsOver();
  if (request.has_value()) changed_.insert(name);
  return meshes_.at(name).Share(request);
}

void Meshes::FollowMembership(absl::Time now) {
  for (auto next = meshes_.begin(); next != meshes_.end();) {
    const auto& [name, mesh] = *next++;
    const Membership::JobQuorum* quorum = membership_.FindQuorum(name);
    if (mesh.eager() || quorum == nullptr || quorum->term != mesh.term())
      Decide(std::string(name), mesh.revision(), now);
  }
}

void Meshes::Tick(absl::Time now) {
  for (auto next = meshes_.begin(); next != meshes_.end();) {
    const auto& [name, mesh] = *next++;
    Decide(std::string(name), mesh.revision(), now);
  }
}

void Meshes::Decide(const std::string& name, uint64_t seen, absl::Time now) {
  Mesh& mesh = meshes_.at(name);
  const Membership::JobQuorum* quorum = membership_.FindQuorum(name);
  const bool current = quorum != nullptr && quorum->term == mesh.term();
  if (current) mesh.Decide(*quorum, kJoinTimeouts * membership_.timeout(), now);
  if (mesh.lost()) membership_.EndTerm(name);
  const bool over = !current || mesh.lost();
  if (over || mesh.revision() != seen) changed_.insert(name);
  if (over) meshes_.erase(name);
}

Mesh::Standing Meshes::StandingOf(const Stream& stream) const {
  const Mesh* mesh = Find(stream.quorum, stream.term);
  return mesh == nullptr ? Mesh::Standing{.over = true}
                         : mesh->StandingOf(stream.worker, stream.number);
}

uint64_t Meshes::Revision(const Stream& stream) const {
  const Mesh* mesh = Find(stream.quorum, stream.term);
  return mesh == nullptr ? 0 : mesh->revision();
}

}  // namespace regatta
