#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "common/job/traits.h"
#include "worker/native/models/operators.h"

namespace regatta {
namespace {

// Enough rows for the products to run at full speed: 64 MiB of logits, or on a GPU 256 MiB.
constexpr uint64_t kLogitsOnCpu = 1 << 24;
constexpr uint64_t kLogitsOnGpu = 1 << 26;
// A whole number of vector registers.
constexpr uint64_t kRowUnit = 16;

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

Objective Operators::ScoreTokens(const at::Tensor& hidden, const at::Tensor& table,
                                 const at::Tensor& labels, std::optional<double> weight,
                                 at::ScalarType compute_type) const {
  const c10::NoGradGuard no_grad;
  const auto length = static_cast<double>(hidden.size(1));
  const auto per_token = weight ? std::optional(*weight / length) : std::nullopt;
  const at::Tensor inputs = hidden.flatten(0, 1).to(compute_type);
  const at::Tensor targets = labels.view({-1, 1});
  const at::Tensor weights = table.to(compute_type);
  const int64_t rows = inputs.size(0);
  const uint64_t chunks =
      DivideRoundingUp(rows * table.size(0), table.is_cpu() ? kLogitsOnCpu : kLogitsOnGpu);
  const auto chunk = static_cast<int64_t>(kRowUnit * DivideRoundingUp(rows, chunks * kRowUnit));
  const at::Tensor room = at::empty({chunk * table.size(0)}, inputs.options());
  const at::Tensor wide_room = compute_type == at::kFloat ? room : at::empty_like(room, at::kFloat);

  const at::Tensor loss = at::zeros({}, inputs.options().dtype(at::kDouble));
  const at::Tensor gradient = weight ? at::empty_like(inputs) : at::Tensor();
  const at::Tensor correct = at::zeros({}, targets.options());
  if (weight && table.requires_grad() && !table.grad().defined())
    table.mutable_grad() = at::zeros_like(table);
  for (int64_t begin = 0; begin < rows; begin += chunk) {
    const int64_t count = std::min(chunk, rows - begin);
    const at::Tensor x = inputs.narrow(0, begin, count);
    // The logits are stored by vocabulary entry, so that each product reads or writes the table in
    // order.
    const auto logits_in = [&](const at::Tensor& values) {
      return values.narrow(0, 0, table.size(0) * count).view({-1, count}).t();
    };
    const at::Tensor logits = logits_in(room);
    Product(logits.t(), weights, x.t().contiguous(), /*add=*/false);
    const at::Tensor wide =
        compute_type == at::kFloat ? logits : logits_in(wide_room).copy_(logits);
    loss.add_(CrossEntropyInPlace(wide, targets.narrow(0, begin, count), per_token, correct));
    if (!weight) continue;
    if (compute_type != at::kFloat) logits.copy_(wide);
    if (table.requires_grad()) Product(table.grad(), logits.t(), x, /*add=*/true);
    Product(gradient.narrow(0, begin, count), logits, weights, /*add=*/false);
  }
  if (!weight) return {.loss_sum = loss.div(length), .correct = correct};
  return {.loss_sum = loss.div(length),
          .root = hidden,
          .root_gradient = gradient.view(hidden.sizes()).to(hidden.scalar_type())};
}

}  // namespace regatta
