#include "worker/native/training/replayer.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>

#include <iostream>

namespace regatta {
namespace {

// Fewer gradients than this are not worth the launch of another graph.
constexpr size_t kInterludeBytes = 4 << 20;

// A tensor over the same memory that does not own it.
at::Tensor Borrowed(const at::Tensor& tensor) {
  return at::for_blob(tensor.data_ptr(), tensor.sizes())
      .strides(tensor.strides())
      .options(tensor.options())
      .target_device(tensor.device())
      .make_tensor();
}

}  // namespace

// Interrupts the recording between stages of the backward pass, so that the sink can send off some
// gradients while the GPU computes the next.
class Replayer::Pausing final : public Drain {
 public:
  Pausing(Replayer& owner, const Recording::Interlude& interlude)
      : Drain(owner.model_,
              [&owner](size_t parameter, const at::Tensor& gradient) {
                owner.gradients_.push_back({parameter, gradient});
              }),
        owner_(owner),
        interlude_(interlude) {}

  absl::Status AfterBackward(size_t stage) override {
    absl::Status status = Drain::AfterBackward(stage);
    size_t bytes = 0;
    for (const Gradient& gradient : owner_.gradients_) bytes += gradient.value.nbytes();
    if (stage == 0 || bytes < kInterludeBytes) return status;
    // The later stages may use these gradients' memory again, as they would without a recording.
    std::vector<Gradient> ready = owner_.gradients_;
    for (Gradient& gradient : ready) gradient.value = Borrowed(gradient.value);
    interlude_([&owner = owner_, ready] {
      for (const auto& [parameter, value] : ready) (*owner.sink_)(parameter, value);
    });
    owner_.gradients_.clear();
    return status;
  }

 private:
  Replayer& owner_;
  const Recording::Interlude& interlude_;
};

bool Replayer::Wants(size_t samples, bool with_sink) {
  const Shape shape{samples, with_sink};
  streak_ = std::exchange(latest_, shape) == shape ? streak_ + 1 : 1;
  if (recording_ != nullptr && shape == recorded_) return true;
  // The libraries choose their kernels in the first passes, which cannot be recorded.
  if (given_up_ || streak_ <= patience_) return false;
  // Where the batch size keeps changing, each new recording waits twice as long as the last.
  if (recording_ != nullptr) patience_ *= 2;
  Forget();
  return true;
}

void Replayer::Forget() {
  for (const at::Tensor& parameter : model_.parameters()) parameter.mutable_grad().reset();
  gradients_.clear();
  loss_.reset();
  recording_.reset();
  inputs_.clear();
}

void Replayer::MakeRoom() {
  if (recording_ != nullptr && !recording_->LeavesRoom()) Forget();
}

void Replayer::Compute(const Recording::Interlude& interlude) {
  gradients_.clear();
  Pausing pausing(*this, interlude);
  const PassOptions options{.compute_type = compute_type_,
                            .weight = 1 / static_cast<double>(recorded_.samples),
                            .hooks = recorded_.with_sink ? &pausing : nullptr};
  for (const at::Tensor& parameter : model_.parameters()) parameter.mutable_grad().reset();
  const auto input = [this](int64_t pass) { return inputs_[pass]; };
  loss_ = TrainingPasses(model_, device_, std::ssize(inputs_), input, options).value();
  if (!recorded_.with_sink) pausing.HandOver(0, model_.parameters().size());
}

std::optional<at::Tensor> Replayer::Run(const std::vector<Batch>& micro_batches,
                                        const GradientSink& sink) {
  if (recording_ == nullptr) {
    recorded_ = latest_;
    const auto room_for = [this](const at::Tensor& host) {
      return at::empty_like(host, at::TensorOptions(device_));
    };
    for (const auto& [inputs, labels] : micro_batches)
      inputs_.push_back({room_for(inputs), room_for(labels)});
    recording_ = gpu_.Record([this](const Recording::Interlude& interlude) { Compute(interlude); });
  }
  if (recording_ == nullptr) {
    std::cerr << "the GPU has too little memory to record a step, so each is launched anew\n";
    given_up_ = true;
    Forget();
    return std::nullopt;
  }
  for (size_t pass = 0; pass < inputs_.size(); ++pass) {
    inputs_[pass].inputs.copy_(micro_batches[pass].inputs, /*non_blocking=*/true);
    inputs_[pass].labels.copy_(micro_batches[pass].labels, /*non_blocking=*/true);
  }
  sink_ = &sink;
  recording_->Replay();
  for (const auto& [parameter, value] : gradients_) {
    if (sink) {
      sink(parameter, value);
    } else {
      model_.parameters()[parameter].mutable_grad() = value;
    }
  }
  return loss_;
}

}  // namespace regatta
