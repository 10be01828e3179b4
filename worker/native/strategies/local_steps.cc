#include "common/base/status_macros.h"
#include "engine/mesh/outer_steps.h"
#include "worker/native/collectives/lent_group.h"
#include "worker/native/strategies/mesh_strategy.h"

namespace regatta {
namespace {

// Each replica steps alone, and the engine's OuterSteps combines their changes.
class LocalSteps final : public MeshStrategy {
 public:
  LocalSteps(const Plan& plan, Learner& learner)
      : learner_(learner),
        outer_(plan, LayoutOf(learner.model_state())),
        inner_(CopyToHost(learner.InnerState())) {
    for (size_t i = 0; i < outer_.layout().size(); ++i) {
      State& part = i < learner.model_state().size() ? global_ : outer_state_;
      part.push_back(TensorOver(outer_.layout()[i], outer_.values()[i]));
    }
    CopyValues(learner.model_state(), global_);
  }

  absl::Status Step(const RoundContext& round) override {
    MeshSession& session = round.session;
    TrainingWork share = round.Share();
    if (!session.continued()) {
      batches_ = share.plan;
      work_.Clear();
    }
    // The next attempt may keep the same share of samples, and then goes on from the next batch.
    share.plan = [&] {
      return session.CheckOpen().ok() && !session.CutsShort() ? batches_() : std::nullopt;
    };
    RETURN_IF_ERROR(AddTraining(Train(learner_, std::move(share), round.control), work_));
    RETURN_IF_ERROR(session.AwaitSlowest());

    LentGroup group(round.group);
    round.group.TakeBytesSent();
    RETURN_IF_ERROR(outer_
                        .Exchange(TensorsOf(BundleOf(learner_.model_state())),
                                  {work_.samples(), round.source.stream.epoch_size()}, group)
                        .status());
    work_.set_bytes_sent(round.group.TakeBytesSent());

    ASSIGN_OR_RETURN(const Replica::Apply commit, session.Commit(work_));
    if (commit.samples == 0) return absl::OkStatus();
    RETURN_IF_ERROR(outer_.Apply(commit.weight, commit.round));
    CopyValues(global_, learner_.model_state());
    CopyValues(learner_.InnerState(), inner_);
    return absl::OkStatus();
  }

  State Committed() const override { return Joined(Joined(global_, outer_state_), inner_); }

  void Rewind() override {
    CopyValues(global_, learner_.model_state());
    CopyValues(inner_, learner_.InnerState());
  }

 private:
  Learner& learner_;
  OuterSteps outer_;
  // These two share the values of `outer_`.
  State global_;
  State outer_state_;
  State inner_;
  // The share in hand: its remaining batches, and the sums of the batches that are done.
  BatchPlan batches_;
  v1::Contribution work_;
};

}  // namespace

std::unique_ptr<MeshStrategy> MakeLocalSteps(const Plan& plan, Learner& learner) {
  return std::make_unique<LocalSteps>(plan, learner);
}

}  // namespace regatta
