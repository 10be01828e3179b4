// A mean loss is a sum over a divisor, which need not be the number of samples: cross-entropy
// divides by the targets that are not ignored, or by their classes' weights. Micro-batches give the
// loss of their whole batch only if each is weighted by its divisor.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <vector>

namespace regatta {

// One divisor for each mean that the loss adds up. Empty if the loss is not known to be a sum of
// means.
using LossDivisors = std::vector<double>;

// This reads the loss's autograd graph, and so must be called before the backward pass.
LossDivisors DivisorsOf(const at::Tensor& loss);

// Each micro-batch's share in the whole batch's loss, or all zeros if that has no target. Nothing
// if a divisor is unknown, or if the loss's means would need different shares.
std::optional<std::vector<double>> SharesOfLoss(std::span<const LossDivisors> micro_batches);

}  // namespace regatta
