#include "worker/native/strategies/hub_rounds.h"

#include <algorithm>

#include "common/job/traits.h"
#include "engine/hub/compression.h"
#include "worker/native/training/state.h"

namespace regatta {

namespace {

bool IsFrozen(const NamedTensor& tensor) { return tensor.role == v1::TENSOR_ROLE_FROZEN; }

}  // namespace

HubRounds::HubRounds(const Plan& plan, Learner& learner)
    : learner_(learner),
      codec_(CodecOf(plan.job())),
      single_(plan.alone),
      carries_(plan.sync_every > 0) {
  if (codec_ != Codec::kNone) unsent_.resize(CompressedValues(LayoutOf(learner.model_state())));
}

State HubRounds::Travelling() const {
  // Under `single` the optimiser lives as long as the job, so it is checkpointed with the model.
  State state = Joined(learner_.model_state(), single_ ? learner_.InnerState() : State());
  std::erase_if(state, IsFrozen);
  return state;
}

State HubRounds::Start() const {
  State state = Travelling();
  std::ranges::copy_if(learner_.model_state(), std::back_inserter(state), IsFrozen);
  return state;
}

void HubRounds::Begin(uint64_t committed_samples) {
  const Carry::From from = carries_ ? carry_.Begin(committed_samples) : Carry::From::kScratch;
  if (from == Carry::From::kKept) {
    CopyValues(kept_, learner_.InnerState());
    unsent_ = kept_unsent_;
    return;
  }
  if (from == Carry::From::kScratch) {
    learner_.ResetInnerState();
    std::ranges::fill(unsent_, 0);
  }
  if (!carries_) return;
  kept_.clear();
  kept_ = CopyToHost(learner_.InnerState());
  kept_unsent_ = unsent_;
}

Bundle HubRounds::Finish(const State& global) {
  carry_.Finish();
  if (codec_ == Codec::kNone) return BundleOf(Travelling());
  const State trained = OnHost(Travelling());
  return BundleOf(Compress(codec_, ViewOf(global), ViewOf(trained), unsent_));
}

}  // namespace regatta
