#include "engine/mesh/host_group.h"

#include <algorithm>
#include <cstring>

#include "common/base/status_macros.h"

namespace regatta {
namespace {

// Enough for a vote.
constexpr uint64_t kUsualMessageBytes = 248;

}  // namespace

absl::StatusOr<std::string> FromFirstRank(const absl::StatusOr<std::string>& answer,
                                          HostGroup& group) {
  if (group.size() == 1) return answer;
  const std::string_view text = answer.ok() ? *answer : answer.status().message();
  const HostBytes header = HostBytes::Allocate(2 * sizeof(uint64_t));
  const std::span<uint64_t> fields = header.As<uint64_t>();
  fields[0] = answer.status().raw_code();
  fields[1] = text.size();
  RETURN_IF_ERROR(group.Broadcast(header));
  const HostBytes body =
      group.rank() == 0 ? HostBytes::CopyOf(text) : HostBytes::Allocate(fields[1]);
  RETURN_IF_ERROR(group.Broadcast(body));
  if (fields[0] == 0) return std::string(body.view());
  return absl::Status(static_cast<absl::StatusCode>(fields[0]), body.view());
}

absl::StatusOr<std::vector<std::string>> FromAllRanks(const std::string& own, HostGroup& group) {
  if (group.size() == 1) return std::vector{own};
  std::vector<std::string> all(group.size());
  // Each slot has a length, and then as much of the message as fits.
  for (uint64_t room = 0, longest = kUsualMessageBytes; room < longest;) {
    room = longest;
    uint64_t length = own.size();
    const size_t slot_bytes = sizeof length + room;
    const HostBytes table = HostBytes::Zeros(group.size() * slot_bytes);
    const auto slot = [&](int rank) { return table.bytes.data() + rank * slot_bytes; };
    std::memcpy(slot(group.rank()), &length, sizeof length);
    own.copy(slot(group.rank()) + sizeof length, room);
    RETURN_IF_ERROR(group.AllGather(table));
    for (int rank = 0; rank < group.size(); ++rank) {
      std::memcpy(&length, slot(rank), sizeof length);
      longest = std::max(longest, length);
      all[rank].assign(slot(rank) + sizeof length, std::min(length, room));
    }
  }
  return all;
}

absl::StatusOr<TensorSource> TensorsOfFirstRank(const absl::StatusOr<TensorSource>& own,
                                                HostGroup& group) {
  if (group.size() == 1) return own;
  ASSIGN_OR_RETURN(
      const std::string bytes,
      FromFirstRank(own.ok() ? absl::StatusOr<std::string>(ToProto(own->layout).SerializeAsString())
                             : own.status(),
                    group));
  v1::TensorLayout listed;
  if (!listed.ParseFromString(bytes)) return absl::DataLossError("rank 0's layout arrived damaged");
  ASSIGN_OR_RETURN(Layout layout, FromProto(listed));
  return TensorSource{layout,
                      [layout, first = own.value_or(TensorSource()).read,
                       &group](size_t i) -> absl::StatusOr<HostBytes> {
                        ASSIGN_OR_RETURN(
                            HostBytes value,
                            group.rank() == 0 ? first(i) : HostBytes::Allocate(layout[i].Bytes()));
                        RETURN_IF_ERROR(group.Broadcast(value));
                        return value;
                      }};
}

}  // namespace regatta
