#pragma once

#include "worker/native/data/dataset.h"

namespace regatta {

// Decodes the bytes of torch.save(sample), where the sample is (input, label), a dict of the two,
// or a tensor alone. LibTorch's own unpickler reads them, which knows tensors and containers and
// can call nothing. InvalidArgument for anything else.
absl::StatusOr<SavedSample> DecodeSample(std::string_view bytes);

}  // namespace regatta
