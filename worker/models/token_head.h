#pragma once

#include "worker/models/model.h"

namespace regatta {

// Model::Score for a language model: the cross-entropy of `hidden` [samples, tokens, width] times
// `table` [vocabulary, width]. The logits of a whole batch would be most of its memory, so it takes
// a few hundred tokens at a time and works out their gradients at once. The table's are added to
// its `grad`, unless it is frozen.
Objective ScoreTokens(const at::Tensor& hidden, const at::Tensor& table, const at::Tensor& labels,
                      std::optional<double> weight, at::ScalarType compute_type);

}  // namespace regatta
