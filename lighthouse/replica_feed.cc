#include "lighthouse/replica_feed.h"

#include <algorithm>
#include <vector>

namespace regatta {

void ReplicaFeed::Encode(const v1::Attempt& attempt) {
  v1::ReplicateResponse head;
  v1::ReplicateResponse members;
  *head.mutable_attempt() = attempt;
  members.mutable_attempt()->mutable_participants()->Swap(
      head.mutable_attempt()->mutable_participants());
  members.mutable_attempt()->mutable_dealt()->Swap(head.mutable_attempt()->mutable_dealt());
  attempt_ = grpc::Slice(head.SerializeAsString());
  grpc::Slice fresh(members.SerializeAsString());
  if (std::ranges::equal(fresh, members_)) return;
  members_ = std::move(fresh);
  ++members_version_;
}

std::optional<grpc::ByteBuffer> ReplicaFeed::Next(const Mesh::Standing& standing,
                                                  absl::Duration heartbeat_timeout,
                                                  Cursor& cursor) {
  const auto& [attempt, verdict, expelled, over] = standing;
  const std::pair attempt_key = attempt == nullptr
                                    ? std::pair<uint64_t, bool>()
                                    : std::pair(attempt->number(), attempt->trained());
  const uint64_t verdict_key = verdict == nullptr ? 0 : verdict->attempt();
  const std::tuple news(attempt_key.first, attempt_key.second, verdict_key, !expelled.empty(),
                        over);
  if (std::exchange(cursor.news, news) == news) return std::nullopt;

  std::vector<grpc::Slice> slices;
  if (attempt != nullptr) {
    if (std::exchange(attempt_key_, attempt_key) != attempt_key) Encode(*attempt);
    slices.push_back(attempt_);
    if (cursor.members != members_version_) slices.push_back(members_);
  }
  cursor.members = attempt == nullptr ? 0 : members_version_;
  if (verdict != nullptr) {
    if (std::exchange(verdict_key_, verdict_key) != verdict_key) {
      v1::ReplicateResponse part;
      *part.mutable_verdict() = *verdict;
      verdict_ = grpc::Slice(part.SerializeAsString());
    }
    slices.push_back(verdict_);
  }
  v1::ReplicateResponse own;
  own.set_expelled(expelled);
  own.set_over(over);
  *own.mutable_heartbeat_timeout() = ToProto(heartbeat_timeout);
  slices.emplace_back(own.SerializeAsString());
  return grpc::ByteBuffer(slices.data(), slices.size());
}

grpc::ByteBuffer ReplicaFeed::Repeat() {
  v1::ReplicateResponse response;
  response.set_unchanged(true);
  const grpc::Slice slice(response.SerializeAsString());
  return {&slice, 1};
}

}  // namespace regatta
