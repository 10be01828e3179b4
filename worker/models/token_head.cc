#include "worker/models/token_head.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "common/job/traits.h"

namespace regatta {
namespace {

// Enough rows for the products to run at full speed: 64 MiB of logits, or on a GPU 256 MiB.
constexpr uint64_t kLogitsOnCpu = 1 << 24;
constexpr uint64_t kLogitsOnGpu = 1 << 26;

// Gives the rows' summed loss. With a weight, it leaves the gradient of weight * loss in `logits`.
// Without one, it adds to `correct`.
at::Tensor CrossEntropyInPlace(const at::Tensor& logits, const at::Tensor& labels,
                               std::optional<double> weight, const at::Tensor& correct) {
  logits.sub_(logits.amax(1, /*keepdim=*/true));
  const at::Tensor picked = logits.gather(1, labels);
  if (!weight) correct.add_(picked.eq(0).sum());
  const at::Tensor sums = logits.exp_().sum(1, /*keepdim=*/true);
  if (weight) {
    logits.mul_(sums.reciprocal().mul_(*weight));
    logits.scatter_(1, labels, logits.gather(1, labels).sub_(*weight));
  }
  return sums.log().sub_(picked).sum(at::kDouble);
}

}  // namespace

Objective ScoreTokens(const at::Tensor& hidden, const at::Tensor& table, const at::Tensor& labels,
                      std::optional<double> weight, at::ScalarType compute_type) {
  const c10::NoGradGuard no_grad;
  const auto length = static_cast<double>(hidden.size(1));
  const auto per_token = weight ? std::optional(*weight / length) : std::nullopt;
  const at::Tensor inputs = hidden.flatten(0, 1).to(compute_type);
  const at::Tensor targets = labels.view({-1, 1});
  const at::Tensor weights = table.to(compute_type);
  const int64_t rows = inputs.size(0);
  const uint64_t chunks =
      DivideRoundingUp(rows * table.size(0), table.is_cpu() ? kLogitsOnCpu : kLogitsOnGpu);
  const auto chunk = static_cast<int64_t>(DivideRoundingUp(rows, chunks));
  const at::Tensor room = at::empty({chunk, table.size(0)}, inputs.options());
  const at::Tensor wide_room = compute_type == at::kFloat ? room : at::empty_like(room, at::kFloat);

  const at::Tensor loss = at::zeros({}, inputs.options().dtype(at::kDouble));
  const at::Tensor gradient = weight ? at::empty_like(inputs) : at::Tensor();
  const at::Tensor correct = at::zeros({}, targets.options());
  if (weight && table.requires_grad() && !table.grad().defined())
    table.mutable_grad() = at::zeros_like(table);
  for (int64_t begin = 0; begin < rows; begin += chunk) {
    const int64_t count = std::min(chunk, rows - begin);
    const at::Tensor x = inputs.narrow(0, begin, count);
    at::Tensor logits = room.narrow(0, 0, count);
    at::mm_out(logits, x, weights.t());
    const at::Tensor wide =
        compute_type == at::kFloat ? logits : wide_room.narrow(0, 0, count).copy_(logits);
    loss.add_(CrossEntropyInPlace(wide, targets.narrow(0, begin, count), per_token, correct));
    if (!weight) continue;
    if (compute_type != at::kFloat) logits.copy_(wide);
    if (table.requires_grad() && compute_type == at::kFloat) {
      table.grad().addmm_(logits.t(), x);
    } else if (table.requires_grad()) {
      table.grad().add_(at::mm(logits.t(), x));
    }
    at::Tensor x_gradient = gradient.narrow(0, begin, count);
    at::mm_out(x_gradient, logits, weights);
  }
  if (!weight) return {.loss_sum = loss.div(length), .correct = correct};
  return {.loss_sum = loss.div(length),
          .root = hidden,
          .root_gradient = gradient.view(hidden.sizes()).to(hidden.scalar_type())};
}

}  // namespace regatta
