#include "lighthouse/torchft_quorums.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {
namespace {

constexpr size_t kMaxReplicas = 100000;
constexpr size_t kMaxIdBytes = 1024;
constexpr size_t kMaxTorchftMemberBytes = 64 << 10;

}  // namespace

absl::Status TorchftQuorums::Heartbeat(const std::string& replica_id, absl::Time now) {
  if (replica_id.empty() || replica_id.size() > kMaxIdBytes) {
    return absl::InvalidArgumentError("a replica_id needs 1 to 1,024 bytes.");
  }
  if (heard_.size() >= kMaxReplicas && !heard_.contains(replica_id)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("this lighthouse has its limit of ", kMaxReplicas, " replicas."));
  }
  heard_[replica_id] = now;
  return absl::OkStatus();
}

absl::Status TorchftQuorums::Ask(const torchft::Member& member, uint64_t call, absl::Time now) {
  if (member.ByteSizeLong() > kMaxTorchftMemberBytes) {
    return absl::InvalidArgumentError("a member may have 64 KiB.");
  }
  RETURN_IF_ERROR(Heartbeat(member.replica_id(), now));
  Request& request = requests_[member.replica_id()];
  if (request.calls.empty()) request.since = now;
  request.member = member;
  request.calls.push_back(call);
  return absl::OkStatus();
}

void TorchftQuorums::Withdraw(const std::string& replica_id, uint64_t call) {
  const auto request = requests_.find(replica_id);
  if (request == requests_.end()) return;
  std::erase(request->second.calls, call);
  if (request->second.calls.empty()) requests_.erase(request);
}

std::optional<TorchftQuorums::Issued> TorchftQuorums::Decide(absl::Time now) {
  if (pause_.Observe(now, timeout_ / 2) != absl::ZeroDuration()) {
    for (auto& [id, heard] : heard_) heard = now;
  }
  std::erase_if(heard_, [&](const auto& entry) { return now - entry.second >= timeout_; });
  const auto was_member = [this](const std::string& id) {
    return std::ranges::binary_search(previous_, id);
  };
  std::vector<std::string> ids;
  bool shrink_only = false;
  attendance_ = {.alive = heard_.size(), .first_asked = now};
  for (const auto& [id, request] : requests_) {
    if (!heard_.contains(id)) continue;
    ids.push_back(id);
    shrink_only |= request.member.shrink_only() && !previous_.empty();
    attendance_.first_asked = std::min(attendance_.first_asked, request.since);
  }
  // Newcomers that ask and are left out count neither towards `min` nor as stragglers.
  if (shrink_only) attendance_.alive -= std::erase_if(ids, std::not_fn(was_member));
  attendance_.asking = ids.size();
  attendance_.continuing = !previous_.empty() && std::ranges::includes(ids, previous_);
  decision_ = DecideQuorum(attendance_, rules_, now);
  if (decision_ != QuorumDecision::kIssue) return std::nullopt;

  Issued issued;
  bool renew = ids != previous_;
  for (const std::string& id : ids) {
    Request request = std::move(requests_.extract(id).mapped());
    renew |= request.member.commit_failures() > 0;
    *issued.quorum.add_participants() = std::move(request.member);
    issued.calls.insert(issued.calls.end(), request.calls.begin(), request.calls.end());
  }
  issued.quorum.set_quorum_id(renew ? ++id_ : id_);
  previous_ = std::move(ids);
  return issued;
}

std::string TorchftQuorums::Explain() const {
  const std::string asking = absl::StrCat(attendance_.asking, " of ",
                                          Counted(attendance_.alive, "live replica"), " asked");
  if (decision_ == QuorumDecision::kTooFew) {
    return absl::StrCat(asking, ", and --min_replicas is ", rules_.min);
  }
  return asking + (decision_ == QuorumDecision::kNoMajority
                       ? ", which is no majority"
                       : "; the others have until --join_timeout_ms");
}

}  // namespace regatta
