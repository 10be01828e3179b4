#include "worker/strategies/hub_rounds.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "common/job/traits.h"
#include "worker/training/state.h"

namespace regatta {

namespace {

bool IsFrozen(const NamedTensor& tensor) { return tensor.role == v1::TENSOR_ROLE_FROZEN; }

}  // namespace

HubRounds::HubRounds(const v1::JobSpec& spec, Learner& learner)
    : learner_(learner),
      codec_(CodecOf(spec)),
      single_(spec.strategy().has_single()),
      carries_(SyncEvery(spec) > 0) {
  for (const NamedTensor& tensor : learner.model_state()) {
    if (codec_ != Codec::kNone && tensor.role == v1::TENSOR_ROLE_PARAMETER) {
      unsent_.push_back({tensor.name, at::zeros(tensor.value.sizes())});
    }
  }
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
  const State live = Joined(learner_.InnerState(), unsent_);
  if (!kept_at_ || committed_samples < *kept_at_) {
    learner_.ResetInnerState();
    for (const NamedTensor& tensor : unsent_) tensor.value.zero_();
    if (carries_) kept_ = CopyToHost(live);
  } else if (finished_ && committed_samples > *kept_at_) {
    CopyValues(live, kept_);
  } else {
    CopyValues(kept_, live);
  }
  if (carries_) kept_at_ = committed_samples;
  finished_ = false;
}

State HubRounds::Finish(const State& global) {
  finished_ = true;
  if (codec_ == Codec::kNone) return Travelling();
  const State trained = Travelling();
  State update = AllocateOnHost(UpdateLayout(codec_, LayoutOf(trained)));
  for (size_t i = 0, parameter = 0; i < trained.size(); ++i) {
    if (trained[i].role != v1::TENSOR_ROLE_PARAMETER) {
      update[i].value.copy_(trained[i].value);
      continue;
    }
    const at::Tensor& before =
        std::ranges::find(global, trained[i].name, &NamedTensor::name)->value;
    const at::Tensor& change = unsent_[parameter].value;
    change.add_(before.sub(trained[i].value.detach().cpu()));
    const std::span<float> scales = codec_ == Codec::kInt8
                                        ? FloatsOf(update[trained.size() + parameter].value)
                                        : std::span<float>();
    Encode(codec_, FloatsOf(change), BytesOf(update[i]), scales);
    ++parameter;
  }
  return update;
}

}  // namespace regatta
