#pragma once

#include <ATen/ops/zeros.h>

#include "worker/native/models/model.h"

namespace regatta {

// What the loss is multiplied by under fp16, so that small gradients do not vanish. The numbers are
// those of PyTorch's GradScaler. Where GradScaler skips a step that overflows, we repeat the step
// at half the scale, so that every sample that is counted has been trained on. Unless `used`, the
// scale is always 1.
class LossScale {
 public:
  explicit LossScale(bool used) : used_(used) { Reset(); }

  bool used() const { return used_; }
  double value() const { return used_ ? scale() : 1; }
  // On the CPU: the scale, and the steps since it changed. Empty unless it is used.
  State state() const {
    return used_ ? State{{"inner/loss_scale", values_, v1::TENSOR_ROLE_INNER_STATE}} : State();
  }

  void Reset() { Set(kFirst); }
  void BeginStep() {
    if (used_ && ++steady_steps() > kStepsBeforeGrowth) Set(2 * scale());
  }
  // Halves the scale after an overflow. Returns whether the step is worth repeating.
  bool Shrink() {
    if (value() <= 1) return false;
    Set(scale() / 2);
    return true;
  }

 private:
  static constexpr double kFirst = 65536;
  static constexpr double kStepsBeforeGrowth = 2000;

  double& scale() const { return values_.data_ptr<double>()[0]; }
  double& steady_steps() const { return values_.data_ptr<double>()[1]; }
  void Set(double next) {
    scale() = next;
    steady_steps() = 0;
  }

  bool used_;
  at::Tensor values_ = at::zeros({2}, at::kDouble);
};

}  // namespace regatta
