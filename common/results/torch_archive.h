#pragma once

#include "absl/status/status.h"
#include "common/tensor/tensor_file.h"

namespace regatta {

// Writes the tensors as torch.save writes a state dict, for torch.load(weights_only=True). Aliases
// share their tensor's storage. Equal tensors give equal bytes.
absl::Status WriteTorchArchive(const TensorReader& tensors, const Path& out);

}  // namespace regatta
