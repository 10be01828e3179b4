#include "worker/native/models/operators.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>

#include "worker/native/models/dropout.h"

namespace regatta {

at::Tensor Operators::Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                             bool transposed) const {
  if (!transposed) return at::linear(x, weight, bias);
  return bias.defined() ? at::addmm(bias, x, weight) : x.mm(weight);
}

at::Tensor Operators::DenseBlock(const at::Tensor& x, const at::Tensor& weight,
                                 const at::Tensor& bias, double dropout) const {
  return Dropout(Linear(x, weight, bias, /*transposed=*/false).relu_(), dropout, /*training=*/true);
}

at::Tensor Operators::ConvBlock(const at::Tensor& x, const at::Tensor& weight,
                                const at::Tensor& bias, at::MemoryFormat /*format*/) const {
  // Pooling first gives the same values, and leaves ReLU a quarter of the work.
  return at::max_pool2d(at::conv2d(x, weight, bias, {1, 1}, {1, 1}), {2, 2}).relu_();
}

at::Tensor Operators::PointwiseConv(const at::Tensor& x, const at::Tensor& filters) const {
  return at::conv2d(x, filters);
}

at::Tensor Operators::BatchNorm(const at::Tensor& x, const BatchNormLayer& layer, bool measure,
                                const at::Tensor& shortcut, bool relu) const {
  if (measure && layer.batches.defined()) layer.batches.add_(1);
  at::Tensor y = at::batch_norm(x, layer.scale, layer.shift, layer.mean, layer.variance, measure,
                                BatchNormLayer::kMomentum, BatchNormLayer::kEpsilon,
                                /*cudnn_enabled=*/true);
  if (shortcut.defined()) y.add_(shortcut);
  if (relu) y.relu_();
  return y;
}

at::Tensor Operators::MaxPool(const at::Tensor& x) const { return at::max_pool2d(x, 3, 2, 1); }

at::Tensor Operators::AddResidual(const at::Tensor& x, const at::Tensor& delta) const {
  return x.add(delta);
}

std::pair<at::Tensor, at::Tensor> Operators::AddAndNorm(const at::Tensor& x,
                                                        const at::Tensor& delta,
                                                        const at::Tensor& scale,
                                                        const at::Tensor& shift,
                                                        double epsilon) const {
  const at::Tensor sum = delta.defined() ? x.add(delta) : x;
  return {sum, shift.defined() ? at::layer_norm(sum, scale.sizes(), scale, shift, epsilon)
                               : at::rms_norm(sum, scale.sizes(), scale, epsilon)};
}

at::Tensor Operators::Gelu(const at::Tensor& x) const { return at::gelu(x, "tanh"); }

at::Tensor Operators::SwiGlu(const at::Tensor& gate, const at::Tensor& up) const {
  return at::silu(gate).mul(up);
}

at::Tensor Operators::Rotate(const at::Tensor& heads, const at::Tensor& cos,
                             const at::Tensor& sin) const {
  const std::vector<at::Tensor> halves = heads.chunk(2, -1);
  return at::cat(
      {halves[0].mul(cos).addcmul(halves[1], sin, -1), halves[1].mul(cos).addcmul(halves[0], sin)},
      -1);
}

at::Tensor Operators::Attend(const at::Tensor& query, const at::Tensor& key,
                             const at::Tensor& value, double dropout) const {
  // Not every attention kernel takes grouped heads as they are.
  const int64_t group = query.size(1) / key.size(1);
  const auto shared = [&](const at::Tensor& x) {
    return group == 1 ? x : x.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
  };
  return at::scaled_dot_product_attention(query, shared(key), shared(value), {}, dropout,
                                          /*is_causal=*/true);
}

void Operators::Product(at::Tensor out, const at::Tensor& left, const at::Tensor& right,
                        bool add) const {
  if (!add) {
    at::mm_out(out, left, right);
  } else if (out.scalar_type() == left.scalar_type()) {
    out.addmm_(left, right);
  } else {
    out.add_(at::mm(left, right));
  }
}

const Operators& AtenOperators() {
  static const Operators kOperators;
  return kOperators;
}

}  // namespace regatta
