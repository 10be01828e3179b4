#include "worker/native/collectives/lent_group.h"

#include <ATen/ops/from_blob.h>

namespace regatta {
namespace {

// A flat tensor over the host's bytes. It keeps them alive, since an abandoned group may go on
// writing to them.
at::Tensor FlatOver(const HostBytes& host, at::ScalarType type = at::kByte) {
  const auto count = static_cast<int64_t>(host.bytes.size() / at::elementSize(type));
  return at::from_blob(host.bytes.data(), {count}, [owner = host.owner](void*) {}, type);
}

}  // namespace

absl::Status LentGroup::Sum(const HostBytes& values, DType type) {
  group_.AllReduce(FlatOver(values, type == DType::kF64 ? at::kDouble : at::kFloat));
  return group_.Await();
}

absl::Status LentGroup::AllGather(const HostBytes& whole) {
  group_.AllGather(FlatOver(whole));
  return group_.Await();
}

absl::Status LentGroup::AllToAll(const HostBytes& received, const HostBytes& parts) {
  group_.AllToAll(FlatOver(received), FlatOver(parts));
  return group_.Await();
}

absl::Status LentGroup::Broadcast(const HostBytes& values) {
  group_.Broadcast(FlatOver(values));
  return group_.Await();
}

}  // namespace regatta
