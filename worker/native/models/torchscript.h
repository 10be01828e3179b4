#pragma once

#include "worker/native/models/loss_divisors.h"
#include "worker/native/models/model.h"

namespace regatta {

// Where the model keeps the divisors of its latest Score. Null unless it is a TorchScript module
// with a loss of its own whose divisors can be told.
const LossDivisors* LatestDivisorsOf(const Model& model);

}  // namespace regatta
