#include "worker/native/strategies/mesh_strategy.h"

#include "common/base/status_macros.h"

namespace regatta {

absl::Status MeshStrategy::Load(const Bundle& checkpoint, Group& /*group*/) {
  RETURN_IF_ERROR(LoadState(checkpoint, Committed()));
  Rewind();
  return absl::OkStatus();
}

absl::Status MeshStrategy::Save(const Sink& sink, Group& /*group*/) {
  const State committed = sink ? Committed() : State();
  for (size_t i = 0; i < committed.size(); ++i) RETURN_IF_ERROR(sink(i, committed[i].value));
  return absl::OkStatus();
}

absl::StatusOr<v1::TaskResult> MeshStrategy::Evaluate(Learner& learner, const EvaluationWork& work,
                                                      const LoopControl& control,
                                                      Group& /*group*/) {
  return regatta::Evaluate(learner, work, control);
}

}  // namespace regatta
