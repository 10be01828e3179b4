#include "worker/native/collectives/messages.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include "common/base/status_macros.h"

namespace regatta {
absl::StatusOr<int64_t> Largest(int64_t own, Group& group) {
  const at::Tensor value = at::empty({1}, at::kLong).fill_(own);
  group.AllReduce(value, Reduction::kMax);
  RETURN_IF_ERROR(group.Await());
  return value.item<int64_t>();
}

absl::StatusOr<std::string> FromFirstRank(const absl::StatusOr<std::string>& answer, Group& group) {
  const std::string_view text = answer.ok() ? *answer : answer.status().message();
  const at::Tensor header = at::empty({2}, at::kLong);
  auto* fields = header.data_ptr<int64_t>();
  fields[0] = answer.status().raw_code();
  fields[1] = std::ssize(text);
  group.Broadcast(header);
  RETURN_IF_ERROR(group.Await());
  const at::Tensor body = at::empty({fields[1]}, at::kByte);
  auto* bytes = static_cast<char*>(body.data_ptr());
  if (group.rank() == 0) text.copy(bytes, text.size());
  group.Broadcast(body);
  RETURN_IF_ERROR(group.Await());
  const std::string_view received(bytes, fields[1]);
  if (fields[0] == 0) return std::string(received);
  return absl::Status(static_cast<absl::StatusCode>(fields[0]), received);
}

absl::StatusOr<std::vector<std::string>> FromAllRanks(const std::string& own, Group& group,
                                                      size_t longest) {
  TORCH_CHECK(own.size() <= longest, "a message to all ranks is too long");
  uint64_t size = own.size();
  const auto slot_bytes = static_cast<int64_t>(sizeof(size) + longest);
  const at::Tensor table = at::zeros({group.size() * slot_bytes}, at::kByte);
  const auto slot = [&](int rank) { return table.data_ptr<uint8_t>() + rank * slot_bytes; };
  std::memcpy(slot(group.rank()), &size, sizeof(size));
  std::ranges::copy(own, slot(group.rank()) + sizeof(size));
  group.AllGather(table);
  RETURN_IF_ERROR(group.Await());
  std::vector<std::string> all;
  all.reserve(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    std::memcpy(&size, slot(rank), sizeof(size));
    const uint8_t* first = slot(rank) + sizeof(size);
    all.emplace_back(first, first + std::min(size, longest));
  }
  return all;
}

}  // namespace regatta
