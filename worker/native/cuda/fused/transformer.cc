// The fused operators that lie between a transformer's matrix products.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "worker/native/cuda/fused/arguments.h"
#include "worker/native/cuda/fused/fused_operators.h"

namespace regatta {
namespace fused {
namespace {

// Every card with bfloat16 has an attention kernel for grouped heads up to this size.
constexpr int64_t kLargestGroupedHead = 128;

// NOLINTBEGIN(readability-identifier-naming): autograd calls these by name.
class Residual : public Function<Residual> {
 public:
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& x,
                            const at::Tensor& delta) {
    at::Tensor sum = at::empty_like(x);
    kernels::AddResidual(Floats(x), Address(delta), Floats(sum), x.numel());
    return sum;
  }

  static variable_list backward(AutogradContext* /*context*/, const variable_list& outputs) {
    return {outputs[0], outputs[0].to(at::kBFloat16)};
  }
};

// Adds `delta` to `x`, and normalises the sum. It returns the sum even without a delta, so that the
// backward pass can add the gradient that comes down the residual stream to the norm's gradient.
class SumAndNorm : public Function<SumAndNorm> {
 public:
  static variable_list forward(AutogradContext* context, const at::Tensor& x,
                               const at::Tensor& scale, const Optional& delta,
                               const Optional& shift, double epsilon) {
    const at::Tensor sum = delta ? at::empty_like(x) : x;
    const at::Tensor out = at::empty_like(x, at::kBFloat16);
    const at::Tensor figures = NewFloats({2, x.numel() / scale.numel()}, x);
    kernels::RowNormForward(Describe(scale, figures, shift.has_value()), Floats(x),
                            Address(delta.value_or(at::Tensor())),
                            Floats(shift.value_or(at::Tensor())), static_cast<float>(epsilon),
                            Floats(sum), Address(out));
    context->save_for_backward({sum, scale, figures});
    context->saved_data["delta"] = delta.has_value();
    context->saved_data["shift"] = shift.has_value();
    context->set_materialize_grads(false);
    return {sum, out};
  }

  static variable_list backward(AutogradContext* context, const variable_list& outputs) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& sum = saved[0];
    const bool shifted = context->saved_data["shift"].toBool();
    const kernels::RowNorm norm = Describe(saved[1], saved[2], shifted);
    const at::Tensor of_x = at::empty_like(sum);
    const at::Tensor of_delta =
        context->saved_data["delta"].toBool() ? at::empty_like(sum, at::kBFloat16) : at::Tensor();
    const at::Tensor of_scale = NewFloats({norm.width}, sum);
    const at::Tensor of_shift = NewFloats({norm.width}, sum);
    const at::Tensor scratch = NewFloats({kernels::RowNormScratchValues(norm)}, sum);
    const at::Tensor of_sum = Dense(outputs[0]);
    const at::Tensor of_out = Dense(outputs[1]);
    TORCH_CHECK(of_out.defined(), "a norm's output was not used");
    kernels::RowNormBackward(norm, Floats(sum), Address(of_out), Floats(of_sum), Floats(scratch),
                             {Floats(of_x), Address(of_delta), Floats(of_scale), Floats(of_shift)});
    return {of_x, of_scale, of_delta, shifted ? of_shift : at::Tensor(), at::Tensor()};
  }

 private:
  static kernels::RowNorm Describe(const at::Tensor& scale, const at::Tensor& figures,
                                   bool centred) {
    return {figures.size(1), static_cast<int>(scale.numel()),  centred, Floats(scale),
            Floats(figures), Floats(figures) + figures.size(1)};
  }
};

class GeluActivation : public Function<GeluActivation> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    context->save_for_backward({x});
    at::Tensor out = at::empty_like(x);
    kernels::GeluForward(Address(x), Address(out), x.numel());
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& outputs) {
    const at::Tensor x = context->get_saved_variables()[0];
    const at::Tensor gradient = Dense(outputs[0]);
    const at::Tensor of_x = at::empty_like(x);
    kernels::GeluBackward(Address(x), Address(gradient), Address(of_x), x.numel());
    return {of_x};
  }
};

class GatedActivation : public Function<GatedActivation> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& up) {
    context->save_for_backward({gate, up});
    at::Tensor out = at::empty_like(gate);
    kernels::SwiGluForward(Address(gate), Address(up), Address(out), out.numel());
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& outputs) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor gradient = Dense(outputs[0]);
    variable_list inputs = {at::empty_like(gradient), at::empty_like(gradient)};
    kernels::SwiGluBackward(Address(saved[0]), Address(saved[1]), Address(gradient),
                            Address(inputs[0]), Address(inputs[1]), gradient.numel());
    return inputs;
  }
};

// Rotary position embeddings, on [samples, tokens, heads, size].
class RotaryPositions : public Function<RotaryPositions> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& cos,
                            const at::Tensor& sin) {
    context->save_for_backward({cos, sin});
    return Turn(x, cos, sin, 1);
  }

  static variable_list backward(AutogradContext* context, const variable_list& outputs) {
    const variable_list saved = context->get_saved_variables();
    return {Turn(Dense(outputs[0]), saved[0], saved[1], -1), at::Tensor(), at::Tensor()};
  }

 private:
  static at::Tensor Turn(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                         float sign) {
    at::Tensor out = at::empty_like(x);
    kernels::Rotate({.rows = x.size(0) * x.size(1),
                     .tokens = static_cast<int>(x.size(1)),
                     .heads = static_cast<int>(x.size(2)),
                     .half = static_cast<int>(cos.size(1)),
                     .cos = Floats(cos),
                     .sin = Floats(sin)},
                    sign, Address(x), Address(out));
    return out;
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace
}  // namespace fused

using fused::Dense;
using fused::Fits;

at::Tensor FusedOperators::AddResidual(const at::Tensor& x, const at::Tensor& delta) const {
  if (!Fits(x, at::kFloat) || !Fits(delta, at::kBFloat16)) return Operators::AddResidual(x, delta);
  return fused::Residual::apply(Dense(x), Dense(delta));
}

std::pair<at::Tensor, at::Tensor> FusedOperators::AddAndNorm(const at::Tensor& x,
                                                             const at::Tensor& delta,
                                                             const at::Tensor& scale,
                                                             const at::Tensor& shift,
                                                             double epsilon) const {
  if (!Fits(x, at::kFloat) || x.size(-1) > kernels::kWidestNorm ||
      (delta.defined() && !Fits(delta, at::kBFloat16))) {
    return Operators::AddAndNorm(x, delta, scale, shift, epsilon);
  }
  const fused::variable_list both =
      fused::SumAndNorm::apply(Dense(x), Dense(scale), fused::IfDefined(Dense(delta)),
                               fused::IfDefined(Dense(shift)), epsilon);
  return {both[0], both[1]};
}

at::Tensor FusedOperators::Gelu(const at::Tensor& x) const {
  return Fits(x, at::kBFloat16) ? fused::GeluActivation::apply(Dense(x)) : Operators::Gelu(x);
}

at::Tensor FusedOperators::SwiGlu(const at::Tensor& gate, const at::Tensor& up) const {
  if (!Fits(gate, at::kBFloat16) || !Fits(up, at::kBFloat16)) return Operators::SwiGlu(gate, up);
  return fused::GatedActivation::apply(Dense(gate), Dense(up));
}

at::Tensor FusedOperators::Rotate(const at::Tensor& heads, const at::Tensor& cos,
                                  const at::Tensor& sin) const {
  if (!Fits(heads, at::kBFloat16) || !Fits(cos, at::kFloat))
    return Operators::Rotate(heads, cos, sin);
  return fused::RotaryPositions::apply(Dense(heads.transpose(1, 2)), Dense(cos), Dense(sin))
      .transpose(1, 2);
}

at::Tensor FusedOperators::Attend(const at::Tensor& query, const at::Tensor& key,
                                  const at::Tensor& value, double dropout) const {
  if (!Fits(query, at::kBFloat16) || query.size(-1) > fused::kLargestGroupedHead)
    return Operators::Attend(query, key, value, dropout);
  return at::scaled_dot_product_attention(query, key, value, {}, dropout, /*is_causal=*/true, {},
                                          /*enable_gqa=*/query.size(1) != key.size(1));
}

}  // namespace regatta
