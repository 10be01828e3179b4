// The losses of models with a row of outputs for each sample. `labels` is [samples] of classes, or
// [samples, outputs] of real numbers.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace regatta {

// In float32. Under "mse" and "bce", a sample's loss is the mean over its outputs, and a class
// stands for a one-hot row, or where there is one output for 0 or 1.
// If there are `class_weights`, each sample's loss is multiplied by that of its class.
at::Tensor SummedLoss(std::string_view loss, const at::Tensor& outputs, const at::Tensor& labels,
                      const at::Tensor& class_weights = {});

// Undefined for real labels. One output means class 1 if it is above zero.
at::Tensor CountCorrect(const at::Tensor& outputs, const at::Tensor& labels);

}  // namespace regatta
