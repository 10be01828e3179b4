#include "worker/native/models/loss_divisors.h"

#include <torch/csrc/autograd/generated/Functions.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace regatta {
namespace {

namespace backward = torch::autograd::generated;
using GradientNode = std::shared_ptr<torch::autograd::Node>;

// These nodes turn a mean into a mean with the same divisor, or two means into their sum.
constexpr std::array<std::string_view, 11> kLinearNodes = {
    "AddBackward0",  "AddBackward1",     "SubBackward0",      "MulBackward1",
    "DivBackward1",  "NegBackward0",     "RsubBackward1",     "ToCopyBackward0",
    "ViewBackward0", "SqueezeBackward0", "UnsqueezeBackward0"};
constexpr double kShareTolerance = 1e-6;

template <typename Kind>
std::optional<double> DivisorAs(const GradientNode& node) {
  const auto* mean = dynamic_cast<const Kind*>(node.get());
  if (mean == nullptr) return std::nullopt;
  if constexpr (requires { mean->self_sym_numel; }) {
    return static_cast<double>(mean->self_sym_numel.expect_int());
  } else if (mean->reduction != at::Reduction::Mean) {
    return std::nullopt;
  } else if constexpr (requires { mean->total_weight_; }) {
    return mean->total_weight_.unpack(node).template item<double>();
  } else {
    return static_cast<double>(mean->self_.unpack().numel());
  }
}

std::optional<double> DivisorOfMean(const GradientNode& node) {
  for (const auto read :
       {DivisorAs<backward::NllLossBackward0>, DivisorAs<backward::NllLoss2DBackward0>,
        DivisorAs<backward::MeanBackward0>, DivisorAs<backward::MeanBackward1>,
        DivisorAs<backward::MseLossBackward0>, DivisorAs<backward::SmoothL1LossBackward0>,
        DivisorAs<backward::HuberLossBackward0>, DivisorAs<backward::BinaryCrossEntropyBackward0>,
        DivisorAs<backward::BinaryCrossEntropyWithLogitsBackward0>}) {
    if (const std::optional<double> divisor = read(node)) return divisor;
  }
  return std::nullopt;
}

}  // namespace

LossDivisors DivisorsOf(const at::Tensor& loss) {
  LossDivisors divisors;
  for (std::vector<GradientNode> open = {loss.grad_fn()}; !open.empty();) {
    const GradientNode node = open.back();
    open.pop_back();
    // A term without a gradient takes no part in the step.
    if (node == nullptr) continue;
    if (const std::optional<double> divisor = DivisorOfMean(node)) {
      divisors.push_back(*divisor);
    } else if (std::ranges::count(kLinearNodes, node->name()) > 0) {
      for (const auto& edge : node->next_edges()) open.push_back(edge.function);
    } else {
      return {};
    }
  }
  return divisors;
}

std::optional<std::vector<double>> SharesOfLoss(std::span<const LossDivisors> micro_batches) {
  const size_t terms = micro_batches[0].size();
  const auto differs = [&](const LossDivisors& part) { return part.size() != terms; };
  if (terms == 0 || std::ranges::any_of(micro_batches, differs)) return std::nullopt;
  std::vector<double> shares(micro_batches.size());
  for (size_t term = 0; term < terms; ++term) {
    double total = 0;
    for (const LossDivisors& part : micro_batches) total += part[term];
    for (size_t i = 0; i < shares.size(); ++i) {
      const double share = total == 0 ? 0 : micro_batches[i][term] / total;
      if (term == 0) shares[i] = share;
      if (std::abs(share - shares[i]) > kShareTolerance) return std::nullopt;
    }
  }
  return shares;
}

}  // namespace regatta
