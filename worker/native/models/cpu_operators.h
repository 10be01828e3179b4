#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "worker/native/models/operators.h"

namespace regatta {

// Our own kernels for float32 on a CPU. Each member is defined in the file of its name.
class CpuOperators : public Operators {
 public:
  // This is one node of the autograd graph, and makes one pass over the activations in each
  // direction. A narrow `weight` is fastest when stored transposed.
  at::Tensor DenseBlock(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                        double dropout) const override;
  // With the kernels of conv_kernels.h.
  at::Tensor ConvBlock(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                       at::MemoryFormat format) const override;
  // On one thread ATen multiplies image by image. This makes one product of the whole batch.
  at::Tensor PointwiseConv(const at::Tensor& x, const at::Tensor& filters) const override;
  // By SmallProduct, where that suits the matrices.
  void Product(at::Tensor out, const at::Tensor& left, const at::Tensor& right,
               bool add) const override;

 private:
  // Whether `x` is float32 on a CPU, outside any Autocast scope.
  static bool Takes(const at::Tensor& x) {
    return x.is_cpu() && x.scalar_type() == at::kFloat &&
           c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU);
  }
};

const CpuOperators& OwnCpuOperators();

// Computes left * right with OwnCpuOperators, outside the autograd graph.
at::Tensor Multiply(const at::Tensor& left, const at::Tensor& right);

}  // namespace regatta
