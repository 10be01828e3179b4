#include "worker/native/models/router.h"

#include <ATen/ops/randn_like.h>
#include <ATen/ops/special_ndtr.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include <numbers>

namespace regatta {
namespace {

// softplus(0) + 0.01: the noise's own weights are zero, and never trained.
constexpr double kNoise = std::numbers::ln2 + 0.01;

// What each expert's term is multiplied by, so that the loss is least at the wanted shares.
at::Tensor Factors(const at::Tensor& logits, double importance) {
  const auto experts = static_cast<double>(logits.size(1));
  at::Tensor factors = logits.new_ones({logits.size(1)});
  if (importance == 0) return factors;
  factors.fill_((experts - 1) / (experts * (1 - importance)))
      .narrow(0, 0, 1)
      .fill_(1 / (experts * importance));
  return factors;
}

at::Tensor SquaredVariation(const at::Tensor& values) {
  return values.var().div(values.mean().square().add(1e-10));
}

// How many tokens each expert would expect if its own noise were drawn again.
at::Tensor ExpectedLoad(const at::Tensor& clean, const at::Tensor& noisy, const at::Tensor& chosen,
                        int64_t top_k) {
  if (top_k == clean.size(1)) return chosen.sum(0, false, at::kFloat);
  const at::Tensor best = std::get<0>(noisy.topk(top_k + 1));
  const at::Tensor bar = at::where(chosen, best.narrow(1, top_k, 1), best.narrow(1, top_k - 1, 1));
  return at::special_ndtr(clean.sub(bar).div(kNoise)).sum(0);
}

}  // namespace

Routing Route(const at::Tensor& logits, const RoutingRules& rules, bool training) {
  const int64_t experts = logits.size(1);
  const int64_t top_k = std::min(rules.top_k, experts);
  const at::Tensor used =
      rules.noisy && training ? logits.add(at::randn_like(logits), kNoise) : logits;
  const auto [best, indices] = used.topk(top_k);
  at::Tensor weights = best.softmax(1);
  if (top_k == 1) {
    // The weight is 1, so the pretrained layer is not scaled down, and yet the router has a
    // gradient.
    const at::Tensor probability = used.softmax(1).gather(1, indices);
    weights = probability.div(probability.detach());
  }
  Routing routing{at::zeros_like(used).scatter(1, indices, weights)};
  if (!training) return routing;

  const at::Tensor chosen = at::zeros_like(used, at::kBool).scatter_(1, indices, true);
  const at::Tensor factors = Factors(logits, rules.expert0_importance);
  if (rules.noisy) {
    routing.balance =
        SquaredVariation(factors.mul(routing.gates.sum(0)))
            .add(SquaredVariation(factors.mul(ExpectedLoad(logits, used, chosen, top_k))));
  } else {
    const at::Tensor shares = chosen.to(at::kFloat).mean(0).div(top_k);
    routing.balance = factors.mul(shares).mul(used.softmax(1).mean(0)).sum().mul(experts);
  }
  return routing;
}

}  // namespace regatta
