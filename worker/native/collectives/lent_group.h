#pragma once

#include "engine/mesh/host_group.h"
#include "worker/native/collectives/group.h"

namespace regatta {

// Offers a Group to the engine, through the HostGroup interface. Each collective waits for all the
// group's operations.
class LentGroup final : public HostGroup {
 public:
  explicit LentGroup(Group& group) : group_(group) {}

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }
  absl::Status Sum(const HostBytes& values, DType type) override;
  absl::Status AllGather(const HostBytes& whole) override;
  absl::Status AllToAll(const HostBytes& received, const HostBytes& parts) override;
  absl::Status Broadcast(const HostBytes& values) override;

 private:
  Group& group_;
};

}  // namespace regatta
