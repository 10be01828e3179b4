// How a block's tokens are shared among its experts.
#pragma once

#include <ATen/core/Tensor.h>

namespace regatta {

struct RoutingRules {
  int64_t top_k = 1;
  // The share that the load-balancing loss aims to give expert 0. Zero treats all experts alike.
  double expert0_importance = 0;
  // True for Llama's way: noise on the logits, and a loss on the spread of importance and load.
  // False for GPT-2's: no noise, and a loss on each expert's share times its mean probability.
  bool noisy = false;
};

struct Routing {
  // [tokens, experts]. Each row sums to 1, and is zero outside the token's top k.
  at::Tensor gates;
  // The load-balancing loss. Undefined unless training.
  at::Tensor balance = {};
};

// `logits` is [tokens, experts], in float32.
Routing Route(const at::Tensor& logits, const RoutingRules& rules, bool training);

}  // namespace regatta
