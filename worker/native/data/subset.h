#pragma once

#include <cstdint>
#include <span>

#include "engine/order/samples.h"
#include "worker/native/data/dataset.h"

namespace regatta {

// A copy of those samples, in that order. Text is not copied.
Samples Subset(const Samples& samples, std::span<const uint32_t> indices);

}  // namespace regatta
