#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace regatta {

// Whether our own kernels can take `input`: float32 on a CPU, outside any Autocast scope.
inline bool IsPlainOnCpu(const at::Tensor& input) {
  return input.is_cpu() && input.scalar_type() == at::kFloat &&
         c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU);
}

}  // namespace regatta
