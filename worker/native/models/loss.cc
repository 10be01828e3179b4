#include "worker/native/models/loss.h"

#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/zeros_like.h>

namespace regatta {
namespace {

at::Tensor AsRows(const at::Tensor& labels, const at::Tensor& outputs) {
  if (labels.is_floating_point()) return labels;
  if (outputs.size(1) == 1) return labels.unsqueeze(1).to(at::kFloat);
  return at::zeros_like(outputs).scatter_(1, labels.unsqueeze(1), 1);
}

}  // namespace

at::Tensor SummedLoss(std::string_view loss, const at::Tensor& outputs, const at::Tensor& labels,
                      const at::Tensor& class_weights) {
  const at::Tensor wide = outputs.to(at::kFloat);
  const bool weighted = class_weights.defined();
  if (loss == "cross_entropy") {
    return at::cross_entropy_loss(
        wide, labels, weighted ? std::optional(class_weights) : std::nullopt, at::Reduction::Sum);
  }
  const at::Tensor rows = AsRows(labels, wide);
  const auto reduction = weighted ? at::Reduction::None : at::Reduction::Sum;
  at::Tensor sum = loss == "mse"
                       ? at::mse_loss(wide, rows, reduction)
                       : at::binary_cross_entropy_with_logits(wide, rows, {}, {}, reduction);
  if (weighted) sum = sum.mul(class_weights.index_select(0, labels).unsqueeze(1)).sum();
  return sum.div(wide.size(1));
}

at::Tensor CountCorrect(const at::Tensor& outputs, const at::Tensor& labels) {
  if (labels.is_floating_point()) return {};
  return (outputs.size(1) == 1 ? outputs.select(1, 0).gt(0) : outputs.argmax(1)).eq(labels).sum();
}

}  // namespace regatta
