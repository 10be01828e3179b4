// The part of ResolveJob for the workers' optimiser, and for a strategy's outer one.
#include "common/job/resolve_parts.h"
#include "common/job/schedule.h"

namespace regatta {
namespace {

void ResolveSgd(const Section& sgd, double lr) {
  sgd.Number("lr", lr, kNotNegative);
  const double momentum = sgd.Number("momentum", 0, kNotNegative);
  const double dampening = sgd.Number("dampening", 0, {.high = 1});
  sgd.Number("weight_decay", 0, kNotNegative);
  sgd.Require(!sgd.Flag("nesterov", false) || (momentum > 0 && dampening == 0), "nesterov",
              "needs a momentum above 0 and no dampening.");
}

struct AdamDefaults {
  double lr;
  double beta2;
  double eps;
};

// For an outer optimiser, the defaults are those of FedAdam.
constexpr AdamDefaults kFedAdam{.lr = 0.01, .beta2 = 0.99, .eps = 1e-3};

void ResolveAdam(const Section& adam, const v1::Adam& settings, AdamDefaults defaults,
                 double weight_decay) {
  adam.Number("lr", defaults.lr, kNotNegative);
  adam.Numbers("betas", {0.9, defaults.beta2}, kBelowOne);
  adam.Require(settings.betas_size() == 2, "betas", "needs two numbers, such as [0.9, 0.999].");
  adam.Number("eps", defaults.eps, kPositive);
  adam.Number("weight_decay", weight_decay, kNotNegative);
  adam.Flag("amsgrad", false);
}

// `Settings` is v1::Optimizer or v1::OuterOptimizer.
template <typename Settings>
void ResolveOptimizer(const Section& optimizer, const Settings& settings, const std::string& kind,
                      double sgd_lr, AdamDefaults adam) {
  if (kind == "sgd") ResolveSgd(optimizer.Enter(kind), sgd_lr);
  if (kind == "adam") ResolveAdam(optimizer.Enter(kind), settings.adam(), adam, 0);
  if (kind == "adamw") ResolveAdam(optimizer.Enter(kind), settings.adamw(), adam, 0.01);
}

}  // namespace

void ResolveInnerOptimizer(const Section& optimizer, const v1::JobSpec& job, const Plan& plan) {
  const std::string kind = optimizer.Choose("adamw");
  // PyTorch's default rate would undo what pretrained weights have learnt. Adapters start afresh.
  const double lr = IsFineTune(job) && !HasAdapters(job) ? 5e-5 : 1e-3;
  ResolveOptimizer(optimizer, job.optimizer(), kind, lr, {.lr = lr, .beta2 = 0.999, .eps = 1e-8});
  optimizer.Check("clip_grad_norm", kPositive);
  if (!optimizer.Has("schedule")) return;
  const std::string shape = optimizer.Enter("schedule").Choose();
  if (shape.empty()) return;
  const Section schedule = optimizer.Enter("schedule").Enter(shape);
  schedule.Number("warmup_steps", 0, {.high = kCount.high});
  const double peak = PeakRate(job.optimizer());
  if (shape == "cosine")
    schedule.Number("min_lr", plan.personalized() ? peak / 10 : 0, {.high = peak});
}

void ResolveOuterOptimizer(const Section& optimizer, const v1::OuterOptimizer& settings,
                           double sgd_lr) {
  ResolveOptimizer(optimizer, settings, optimizer.Choose(), sgd_lr, kFedAdam);
}

}  // namespace regatta
