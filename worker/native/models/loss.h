// The losses of models with a row of outputs for each sample. `labels` is [samples] of classes, or
// [samples, outputs] of real numbers.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace regatta {

// The loss is in float32. Under "mse" and "bce", a sample's loss is the mean over its outputs. A
// class then stands for a one-hot row, or for 0 or 1 if there is only one output. If there are
// `class_weights`, each sample's loss is multiplied by its class's weight.
at::Tensor SummedLoss(std::string_view loss, const at::Tensor& outputs, const at::Tensor& labels,
                      const at::Tensor& class_weights = {});

// Returns an undefined tensor if the labels are real numbers. A single output means class 1 if it
// is above zero.
at::Tensor CountCorrect(const at::Tensor& outputs, const at::Tensor& labels);

}  // namespace regatta
