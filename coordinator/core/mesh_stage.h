#pragma once

#include <utility>
#include <vector>

#include "coordinator/core/stage.h"

namespace regatta {

// A generation of a mesh job. Every member is a replica, and the lighthouse decides the rest, so
// the stage never ends by itself.
class MeshStage final : public Stage {
 public:
  explicit MeshStage(v1::Task replicate) : task_(std::move(replicate)) {}

  void Deal(Crew& crew, const Assign& assign, absl::Time /*now*/) override {
    for (Member* member : crew.Available()) assign(*member, task_);
  }
  void Lose(const Member& /*member*/, absl::Time /*now*/) override {}
  int Fail(const Member& /*member*/) override { return 0; }
  absl::Status Complete(const Member& /*member*/, Outcome /*outcome*/) override {
    return absl::OkStatus();
  }
  bool Whole() const override { return false; }
  std::vector<Outcome> Outcomes() const override { return {}; }

 private:
  v1::Task task_;
};

}  // namespace regatta
