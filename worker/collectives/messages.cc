#include "worker/collectives/messages.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "common/base/status_macros.h"

namespace regatta {
namespace {

// A byte for the length, and the message.
constexpr int64_t kSlotBytes = 256;

}  // namespace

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

absl::StatusOr<std::vector<std::string>> FromAllRanks(const std::string& own, Group& group) {
  TORCH_CHECK(own.size() < kSlotBytes, "a message to all ranks is too long");
  const at::Tensor table = at::zeros({group.size() * kSlotBytes}, at::kByte);
  const auto slot = [&](int rank) { return table.data_ptr<uint8_t>() + rank * kSlotBytes; };
  *slot(group.rank()) = own.size();
  std::ranges::copy(own, slot(group.rank()) + 1);
  group.AllGather(table);
  RETURN_IF_ERROR(group.Await());
  std::vector<std::string> all;
  all.reserve(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    all.emplace_back(slot(rank) + 1, slot(rank) + 1 + *slot(rank));
  }
  return all;
}

}  // namespace regatta
