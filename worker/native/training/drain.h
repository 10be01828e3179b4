#pragma once

#include <functional>
#include <utility>

#include "worker/native/training/pass.h"

namespace regatta {

// Is given a parameter's index and its whole gradient. It must not keep the tensor: the memory is
// used again by the kernels that are queued after the call.
using GradientSink = std::function<void(size_t parameter, const at::Tensor& gradient)>;

// Hands each gradient to a sink as soon as it is complete.
class Drain : public StageHooks {
 public:
  Drain(const Model& model, GradientSink sink) : model_(model), sink_(std::move(sink)) {}

  void BeginTraining(bool last) override { last_ = last; }

  absl::Status AfterBackward(size_t stage) override {
    for (const size_t number : model_.stages()[stage].blocks) {
      const Model::Block& block = model_.blocks()[number];
      if (last_ && block.first_stage == stage) HandOver(block.begin, block.end);
    }
    return absl::OkStatus();
  }

  void HandOver(size_t begin, size_t end) const {
    for (size_t i = end; i-- > begin;) {
      sink_(i, std::exchange(model_.parameters()[i].mutable_grad(), at::Tensor()));
    }
  }

 private:
  const Model& model_;
  GradientSink sink_;
  bool last_ = false;
};

}  // namespace regatta
