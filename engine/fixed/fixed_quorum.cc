#include "engine/fixed/fixed_quorum.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"

namespace regatta {

std::string FixedQuorum::NameOf(int rank) { return absl::StrCat("rank-", rank); }

FixedQuorum::FixedQuorum(HostGroup& group, const v1::Version& checkpoint, Wishes wishes)
    : group_(group), wishes_(std::move(wishes)) {
  v1::ReplicateResponse first;
  *first.mutable_heartbeat_timeout() = ToProto(absl::Hours(1));
  v1::Attempt& attempt = *first.mutable_attempt();
  attempt.set_number(1);
  attempt.set_deal(1);
  attempt.set_group(1);
  *attempt.mutable_version() = checkpoint;
  for (int rank = 0; rank < group.size(); ++rank) {
    v1::Participant& participant = *attempt.add_participants();
    participant.mutable_replica()->set_worker(NameOf(rank));
    participant.mutable_replica()->set_slot(rank);
    participant.set_from_checkpoint(true);
    attempt.add_dealt(NameOf(rank));
  }
  latest_ = std::make_shared<v1::ReplicateResponse>(std::move(first));
}

absl::Status FixedQuorum::Send(const v1::ReplicateRequest& request) {
  const v1::Attempt& attempt = latest_->attempt();
  if (request.vote().attempt() == attempt.number())
    return request.vote().has_contribution() ? Decide(request) : absl::OkStatus();
  if (request.trained_deal() != attempt.deal()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<std::string> drops,
                   FromAllRanks(CutsShort(/*evaluating=*/false) ? "drop" : "", group_));
  pausing_ |= std::ranges::count(drops, "drop") > 0;
  auto next = std::make_shared<v1::ReplicateResponse>(*latest_);
  next->mutable_attempt()->set_trained(true);
  latest_ = std::move(next);
  return absl::OkStatus();
}

absl::Status FixedQuorum::Decide(const v1::ReplicateRequest& request) {
  v1::Contribution own = request.vote().contribution();
  own.set_leaving(own.leaving() || wishes_.stop());
  ASSIGN_OR_RETURN(std::vector<v1::Contribution> parts, MessagesOfAllRanks(own, group_));
  const bool diverged = std::ranges::any_of(
      parts, [&](const v1::Contribution& part) { return part.digest() != parts[0].digest(); });
  if (diverged && request.sharded()) return absl::DataLossError("the ranks' buffers differ");

  auto next = std::make_shared<v1::ReplicateResponse>();
  *next->mutable_heartbeat_timeout() = latest_->heartbeat_timeout();
  v1::Attempt& attempt = *next->mutable_attempt() = latest_->attempt();
  if (!diverged) {
    pausing_ |= std::ranges::any_of(parts, &v1::Contribution::leaving);
    attempt.mutable_version()->set_generation(1);
    attempt.mutable_version()->set_commits(attempt.version().commits() + 1);
    v1::Verdict& verdict = *next->mutable_verdict();
    verdict.set_attempt(attempt.number());
    *verdict.mutable_version() = attempt.version();
    for (v1::Contribution& part : parts) *verdict.add_contributions() = std::move(part);
  }
  attempt.set_number(attempt.number() + 1);
  attempt.set_deal(attempt.number());
  attempt.clear_trained();
  for (v1::Participant& participant : *attempt.mutable_participants()) {
    participant.clear_heal();
    if (diverged && participant.replica().slot() > 0) participant.set_from_rank(0);
  }
  latest_ = std::move(next);
  return absl::OkStatus();
}

absl::StatusOr<CommittedState> FixedQuorum::ShareFirstState(const CommittedState& own) {
  CommittedState first;
  ASSIGN_OR_RETURN(const std::string tracker,
                   FromFirstRank(own.tracker.SerializeAsString(), group_));
  if (!first.tracker.ParseFromString(tracker))
    return absl::DataLossError("rank 0's state arrived damaged");
  ASSIGN_OR_RETURN(const TensorSource tensors, TensorsOfFirstRank(own.tensors, group_));
  ASSIGN_OR_RETURN(first.tensors, ReadAll(tensors));
  return first;
}

absl::StatusOr<std::unique_ptr<HealingSource>> FixedQuorum::Offer(const v1::Attempt& /*attempt*/,
                                                                  int /*rank*/,
                                                                  CommittedState state) {
  RETURN_IF_ERROR(ShareFirstState(state).status());
  return nullptr;
}

absl::StatusOr<CommittedState> FixedQuorum::Receive(const v1::Attempt& /*attempt*/, int /*source*/,
                                                    const KeepWaiting& /*keep_waiting*/) {
  return ShareFirstState({});
}

}  // namespace regatta
