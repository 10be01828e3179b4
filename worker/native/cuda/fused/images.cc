// The fused operators that lie between the convolutions of an image model. Tensors have their
// channels last.
#include <ATen/ops/conv2d.h>
#include <ATen/ops/empty_like.h>

#include "worker/native/cuda/fused/arguments.h"
#include "worker/native/cuda/fused/fused_operators.h"

namespace regatta {
namespace fused {
namespace {

constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

at::Tensor Pixels(const at::Tensor& images) { return Dense(images, kChannelsLast); }

at::Tensor NewPixels(at::IntArrayRef shape, const at::Tensor& beside) {
  return at::empty(shape, beside.options(), kChannelsLast);
}

at::Tensor NewBytes(int64_t count, const at::Tensor& beside) {
  return at::empty({count}, beside.options().dtype(at::kByte));
}

// NOLINTBEGIN(readability-identifier-naming): autograd calls these by name.
class NormedChannels : public Function<NormedChannels> {
 public:
  // `layer` gives the running statistics.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& scale,
                            const at::Tensor& shift, const Optional& shortcut,
                            const BatchNormLayer* layer, bool relu) {
    const at::Tensor figures = NewFloats({2, x.size(1)}, x);
    const at::Tensor passed = relu ? NewBytes(x.numel() / kernels::kPack, x) : at::Tensor();
    at::Tensor out = NewPixels(x.sizes(), x);
    const Arguments arguments(x, scale, figures, passed);
    kernels::ChannelNormForward(arguments.norm, Address(x), Floats(shift), BatchNormLayer::kEpsilon,
                                {Floats(layer->mean), Floats(layer->variance),
                                 Address<int64_t>(layer->batches), BatchNormLayer::kMomentum},
                                Address(shortcut.value_or(at::Tensor())), Address(out));
    context->save_for_backward({x, scale, figures, passed});
    context->saved_data["shortcut"] = shortcut.has_value();
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& outputs) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor gradient = Pixels(outputs[0]);
    variable_list inputs = {NewPixels(x.sizes(), x), NewFloats({x.size(1)}, x),
                            NewFloats({x.size(1)}, x)};
    inputs.resize(6);
    if (context->saved_data["shortcut"].toBool()) inputs[3] = NewPixels(x.sizes(), x);
    const Arguments arguments(x, saved[1], saved[2], saved[3]);
    kernels::ChannelNormBackward(
        arguments.norm, Address(x), Address(gradient),
        {Address(inputs[0]), Address(inputs[3]), Floats(inputs[1]), Floats(inputs[2])});
    return inputs;
  }

 private:
  // The kernels' description of the layer, and the room that they work in.
  struct Arguments {
    Arguments(const at::Tensor& x, const at::Tensor& scale, const at::Tensor& figures,
              const at::Tensor& passed) {
      const auto width = static_cast<int>(x.size(1));
      const int64_t rows = x.numel() / width;
      room = NewFloats({3 * width + kernels::ScratchValues(rows, width)}, x);
      norm = {.rows = rows,
              .width = width,
              .scale = Floats(scale),
              .mean = Floats(figures),
              .inverse_deviation = Floats(figures) + width,
              .passed = Address<uint8_t>(passed),
              .scratch = Floats(room) + 3 * width,
              .factors = Floats(room)};
    }

    at::Tensor room;
    kernels::ChannelNorm norm{};
  };
};

// Max-pooling. If there is a bias, it is then added, and ReLU follows.
class Pooled : public Function<Pooled> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const Optional& bias,
                            int64_t window) {
    kernels::Pooling pooling = Describe(x.sizes(), window, {});
    at::Tensor out = NewPixels(
        {x.size(0), x.size(1), pooling.Pooled(pooling.height), pooling.Pooled(pooling.width)}, x);
    const at::Tensor winners = NewBytes(out.numel(), x);
    pooling.winners = Address<uint8_t>(winners);
    kernels::PoolForward(pooling, Address(x), Floats(bias.value_or(at::Tensor())), Address(out));
    context->save_for_backward({winners});
    context->saved_data["shape"] = x.sizes();
    context->saved_data["window"] = window;
    context->saved_data["biased"] = bias.has_value();
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& outputs) {
    const std::vector<int64_t> shape = context->saved_data["shape"].toIntVector();
    const kernels::Pooling pooling =
        Describe(shape, context->saved_data["window"].toInt(), context->get_saved_variables()[0]);
    const at::Tensor gradient = Pixels(outputs[0]);
    variable_list inputs = {NewPixels(shape, gradient), at::Tensor(), at::Tensor()};
    kernels::PoolBackward(pooling, Address(gradient), Address(inputs[0]));
    if (context->saved_data["biased"].toBool()) {
      const at::Tensor scratch =
          NewFloats({kernels::ScratchValues(pooling.Pixels(), pooling.channels)}, gradient);
      inputs[1] = NewFloats({pooling.channels}, gradient);
      kernels::PoolBiasBackward(pooling, Address(gradient), Floats(scratch), Floats(inputs[1]));
    }
    return inputs;
  }

 private:
  static kernels::Pooling Describe(at::IntArrayRef shape, int64_t window,
                                   const at::Tensor& winners) {
    return {.images = static_cast<int>(shape[0]),
            .height = static_cast<int>(shape[2]),
            .width = static_cast<int>(shape[3]),
            .channels = static_cast<int>(shape[1]),
            .window = static_cast<int>(window),
            .winners = Address<uint8_t>(winners)};
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace
}  // namespace fused

at::Tensor FusedOperators::ConvBlock(const at::Tensor& x, const at::Tensor& weight,
                                     const at::Tensor& bias, at::MemoryFormat format) const {
  const int64_t outputs = x.numel() / x.size(1) * weight.size(0);
  if (!fused::Fits(bias, at::kFloat) || outputs >= kernels::kMostValues)
    return Operators::ConvBlock(x, weight, bias, format);
  const at::Tensor convolved = at::conv2d(x, weight, {}, {1, 1}, {1, 1});
  return fused::Pooled::apply(fused::Pixels(convolved), fused::Optional(fused::Dense(bias)), 2);
}

at::Tensor FusedOperators::BatchNorm(const at::Tensor& x, const BatchNormLayer& layer, bool measure,
                                     const at::Tensor& shortcut, bool relu) const {
  if (!measure || !fused::Fits(x, at::kBFloat16, 1) ||
      (shortcut.defined() && shortcut.scalar_type() != at::kBFloat16)) {
    return Operators::BatchNorm(x, layer, measure, shortcut, relu);
  }
  return fused::NormedChannels::apply(fused::Pixels(x), layer.scale, layer.shift,
                                      fused::IfDefined(fused::Pixels(shortcut)), &layer, relu);
}

at::Tensor FusedOperators::MaxPool(const at::Tensor& x) const {
  if (!fused::Fits(x, at::kBFloat16, 1)) return Operators::MaxPool(x);
  return fused::Pooled::apply(fused::Pixels(x), fused::Optional(), 3);
}

}  // namespace regatta
