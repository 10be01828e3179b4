#include "common/numeric/outer_optimizer.h"

#include <algorithm>
#include <cmath>

namespace regatta {
namespace {

const v1::Adam& AdamOf(const v1::OuterOptimizer& settings) {
  return settings.has_adam() ? settings.adam() : settings.adamw();
}

void SgdStep(const v1::Sgd& sgd, uint64_t step, std::span<const double> global,
             std::span<double> weights, std::span<const std::span<double>> state) {
  const double momentum = sgd.momentum();
  // PyTorch starts the buffer as the first gradient, undamped.
  const double intake = step == 1 ? 1 : 1 - sgd.dampening();
  for (size_t i = 0; i < weights.size(); ++i) {
    double gradient = global[i] - weights[i] + sgd.weight_decay() * global[i];
    if (momentum != 0) {
      double& buffer = state[0][i];
      buffer = momentum * buffer + intake * gradient;
      gradient = sgd.nesterov() ? gradient + momentum * buffer : buffer;
    }
    weights[i] = global[i] - sgd.lr() * gradient;
  }
}

void AdamStep(const v1::Adam& adam, bool decoupled, uint64_t step, std::span<const double> global,
              std::span<double> weights, std::span<const std::span<double>> state) {
  const double beta1 = adam.betas(0);
  const double beta2 = adam.betas(1);
  const double rate = adam.lr() / (1 - std::pow(beta1, step));
  const double correction = std::sqrt(1 - std::pow(beta2, step));
  const double penalty = decoupled ? 0 : adam.weight_decay();
  const double shrink = decoupled ? 1 - adam.lr() * adam.weight_decay() : 1;
  for (size_t i = 0; i < weights.size(); ++i) {
    const double gradient = global[i] - weights[i] + penalty * global[i];
    const double mean = state[0][i] = beta1 * state[0][i] + (1 - beta1) * gradient;
    double square = state[1][i] = beta2 * state[1][i] + (1 - beta2) * gradient * gradient;
    if (adam.amsgrad()) square = state[2][i] = std::max(state[2][i], square);
    weights[i] = shrink * global[i] - rate * mean / (std::sqrt(square) / correction + adam.eps());
  }
}

}  // namespace

std::vector<std::string> OuterStateNames(const v1::OuterOptimizer& settings) {
  std::vector<std::string> names;
  if (settings.sgd().momentum() != 0) names = {"momentum_buffer"};
  if (settings.has_adam() || settings.has_adamw()) names = {"exp_avg", "exp_avg_sq"};
  if (AdamOf(settings).amsgrad()) names.emplace_back("max_exp_avg_sq");
  return names;
}

void OuterStep(const v1::OuterOptimizer& settings, uint64_t step, std::span<const double> global,
               std::span<double> weights, std::span<const std::span<double>> state) {
  if (settings.has_sgd()) {
    SgdStep(settings.sgd(), step, global, weights, state);
  } else {
    AdamStep(AdamOf(settings), settings.has_adamw(), step, global, weights, state);
  }
}

}  // namespace regatta
