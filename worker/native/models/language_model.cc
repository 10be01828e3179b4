#include "worker/native/models/language_model.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/job/adapters.h"
#include "common/job/metric_sums.h"
#include "worker/native/models/dropout.h"
#include "worker/native/models/router.h"

namespace regatta {
namespace {

constexpr double kRouterDeviation = 0.02;

}  // namespace

LanguageModel::LanguageModel(const ModelContext& context)
    : Model(context), spec_(context.spec), client_(context.client) {}

at::Tensor LanguageModel::Logits(const at::Tensor& output) const {
  return at::linear(output, head_);
}

Objective LanguageModel::Score(const at::Tensor& output, const at::Tensor& labels,
                               std::optional<double> weight, at::ScalarType compute_type) const {
  return ops().ScoreTokens(output, head_, labels, weight, compute_type);
}

void LanguageModel::TakeFigures(double weight, v1::TaskResult& result) const {
  auto& figures = *result.mutable_metrics();
  if (const at::Tensor use = std::exchange(expert_use_, {}); use.defined()) {
    const at::Tensor shares = use.div(use.sum()).cpu();
    for (int64_t expert = 0; expert < shares.size(0); ++expert) {
      AddToMean(shares[expert].item<double>() * weight, weight,
                figures[absl::StrCat("expert_", expert, "_use")]);
    }
  }
  for (const NamedTensor& tensor : state()) {
    if (tensor.name.ends_with(kActiveRank))
      AddToMean(tensor.value.item<double>() * weight, weight, figures["lora_rank"]);
  }
}

at::Tensor LanguageModel::Draw(const std::string& name, at::IntArrayRef shape,
                               const Distribution& from) const {
  const uint64_t seed = Random(spec_.seed(), Stream::kAdapters, {Crc32(name)}).Next();
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  // Uniform values are drawn in order, so a lower rank gets the first rows of a higher one.
  return from.kind == Distribution::kUniform
             ? at::empty(shape).uniform_(-from.scale, from.scale, generator)
             : at::empty(shape).normal_(0, from.scale, generator);
}

Adapter LanguageModel::AddAdapter(const std::string& scope, const Linear& linear) {
  if (!spec_.model().has_lora()) return {};
  const int64_t rank = RankOf(lora_, client_);
  const std::string layer = absl::StrCat(scope, ".", linear.name);
  const std::string name = absl::StrCat(layer, kFactorA);
  const at::Tensor a =
      Draw(name, {rank, linear.inputs()}, {Distribution::kUniform, 1 / std::sqrt(linear.inputs())});
  const Sharing sharing = SharingOf(spec_, name);
  Adapter adapter{sharing == Sharing::kFrozen ? AddBuffer(name, a, v1::TENSOR_ROLE_FROZEN)
                                              : AddTrained(name, a),
                  AddTrained(absl::StrCat(layer, kFactorB), at::zeros({linear.outputs(), rank}))};
  if (spec_.strategy().personalized().aggregation() == "hetlora" && ExpertOf(name) &&
      sharing == Sharing::kShared) {
    adapter.active_rank =
        AddBuffer(absl::StrCat(layer, kActiveRank), at::full({}, rank, at::kLong));
  }
  return adapter;
}

std::vector<at::Tensor> LanguageModel::AddRouter(const std::string& scope, int64_t width) {
  const int64_t experts = ExpertsOf(lora_, client_);
  std::vector<at::Tensor> layers;
  if (experts < 2 || lora_.router().has_none()) return layers;
  for (int i = 0; i < (spec_.model().has_llama() ? 2 : 1); ++i) {
    const std::string name = absl::StrCat(scope, kRouterPart, i, ".weight");
    layers.push_back(AddTrained(name, Draw(name, {experts, i == 0 ? width : experts},
                                           {Distribution::kNormal, kRouterDeviation})));
  }
  return layers;
}

at::Tensor LanguageModel::Apply(const Linear& linear, const at::Tensor& x, bool with_bias) const {
  return ops().Linear(x, linear.layer.weight, with_bias ? linear.layer.bias : at::Tensor(),
                      linear.transposed);
}

at::Tensor LanguageModel::Adapt(const at::Tensor& sum, const Adapter& adapter, const at::Tensor& x,
                                Mode mode, const at::Tensor& gate) const {
  if (!adapter.a.defined()) return sum;
  const at::Tensor low =
      at::linear(Dropout(x, lora_.dropout(), mode != Mode::kEvaluate), adapter.a);
  return at::addmm(sum, gate.defined() ? low.mul(gate) : low, adapter.b.t(), 1,
                   ScaleOf(lora_, client_));
}

LanguageModel::Function LanguageModel::AddAttentionAdapter(const std::string& scope,
                                                           const Linear& linear) {
  return [this, linear, adapter = AddAdapter(scope, linear)](const at::Tensor& x, Mode mode) {
    return Adapt(Apply(linear, x), adapter, x, mode);
  };
}

at::Tensor LanguageModel::Gates(const std::vector<at::Tensor>& router, const at::Tensor& x,
                                Mode mode) const {
  const int64_t experts = ExpertsOf(lora_, client_);
  if (experts < 2) return {};
  if (router.empty()) return x.new_full({1, experts}, 1 / static_cast<double>(experts), at::kFloat);
  at::Tensor logits = at::linear(x, router[0]);
  if (router.size() > 1) logits = at::linear(logits.tanh(), router[1]);
  const bool llama = spec_.model().has_llama();
  const Routing routing =
      Route(logits.to(at::kFloat), {lora_.top_k(), lora_.router().expert0_importance(), llama},
            mode != Mode::kEvaluate);
  // Llama sums the blocks' losses, and GPT-2 takes their mean.
  const double weight =
      lora_.router().balance_weight() / (llama ? 1 : spec_.model().gpt2().n_layer());
  if (routing.balance.defined()) AddPenalty(routing.balance.mul(weight));
  if (mode == Mode::kEvaluate) {
    const at::Tensor use = routing.gates.sum(0, /*keepdim=*/false, at::kDouble);
    expert_use_ = expert_use_.defined() ? expert_use_.add(use) : use;
  }
  return routing.gates;
}

// The experts share their frozen layers, which are linear. So the layers before the activation run
// once for all the experts, and the layer after it runs once on the gated sum. Experts thus add
// hardly any products.
at::Tensor LanguageModel::Mix(const FeedForward& base, const std::vector<Expert>& experts,
                              const at::Tensor& gates, const at::Tensor& x, Mode mode) const {
  std::vector<at::Tensor> frozen;
  frozen.reserve(base.up.size());
  for (const Linear& linear : base.up) frozen.push_back(Apply(linear, x));
  std::vector<at::Tensor> active;
  for (const Expert& expert : experts) {
    std::vector<at::Tensor> inner = frozen;
    for (size_t i = 0; i < inner.size(); ++i) inner[i] = Adapt(frozen[i], expert.up[i], x, mode);
    active.push_back(base.activation(inner));
  }
  if (!gates.defined()) return Adapt(Apply(base.down, active[0]), experts[0].down, active[0], mode);

  const std::vector<at::Tensor> gate = gates.to(active[0].scalar_type()).split(1, 1);
  at::Tensor sum = active[0].mul(gate[0]);
  for (size_t e = 1; e < experts.size(); ++e) sum = sum.addcmul(active[e], gate[e]);
  at::Tensor out = Apply(base.down, sum, /*with_bias=*/false);
  // The gates sum to 1, but with one chosen expert that sum has a gradient.
  if (base.down.layer.bias.defined())
    out = out.addcmul(gates.sum(1, /*keepdim=*/true), base.down.layer.bias);
  for (size_t e = 0; e < experts.size(); ++e)
    out = Adapt(out, experts[e].down, active[e], mode, gate[e]);
  return out;
}

void LanguageModel::PenaliseTails(const std::vector<Expert>& experts) const {
  const auto penalise = [&](const Adapter& adapter) {
    AddPenalty(adapter.Tail(lora_.pruning().keep()).mul(lora_.pruning().weight()));
  };
  for (const Expert& expert : experts) {
    std::ranges::for_each(expert.up, penalise);
    penalise(expert.down);
  }
}

LanguageModel::Function LanguageModel::AddExperts(const std::string& scope,
                                                  const FeedForward& base) {
  std::vector<Expert> experts(std::max(1U, ExpertsOf(lora_, client_)));
  for (size_t e = 0; e < experts.size(); ++e) {
    const std::string own = absl::StrCat(scope, kExpertsPart, e);
    for (const Linear& linear : base.up) experts[e].up.push_back(AddAdapter(own, linear));
    experts[e].down = AddAdapter(own, base.down);
  }
  return [this, base, experts, router = AddRouter(scope, base.down.outputs())](const at::Tensor& x,
                                                                               Mode mode) {
    if (mode != Mode::kEvaluate && lora_.pruning().weight() > 0) PenaliseTails(experts);
    return Mix(base, experts, Gates(router, x, mode), x, mode);
  };
}

}  // namespace regatta
