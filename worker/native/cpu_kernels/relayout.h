// Copies between layouts. ATen transposes a value at a time, which for a large matrix takes longer
// than a training step.
#pragma once

#include <ATen/core/Tensor.h>

namespace regatta {

// Like `into.copy_(from)`, outside autograd.
void CopyInto(const at::Tensor& into, const at::Tensor& from);
// Like `tensor.detach().contiguous(format)`.
at::Tensor LaidOut(const at::Tensor& tensor,
                   at::MemoryFormat format = at::MemoryFormat::Contiguous);

}  // namespace regatta
