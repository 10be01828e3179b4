#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "worker/native/cpu_kernels/conv_kernels.h"
#include "worker/native/cpu_kernels/relayout.h"
#include "worker/native/models/cpu_operators.h"

namespace regatta {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;
// The number of images whose gradients are summed before they join the batch's. It is fixed, so the
// result does not depend on the number of threads.
constexpr int64_t kGroup = 8;

ConvShape ShapeOf(const at::Tensor& input, const at::Tensor& weight) {
  return {input.size(2), input.size(3), input.size(1), weight.size(0)};
}

// One image with a border of zeros, aligned for vector loads.
class PaddedImage {
 public:
  explicit PaddedImage(const ConvShape& shape)
      : shape_(shape),
        buffer_(at::zeros({shape.PaddedValues()})),
        values_(buffer_.data_ptr<float>()) {}

  float* values() const { return values_; }
  void Clear() { std::fill_n(values_, shape_.PaddedValues(), 0); }

  void Load(const float* batch, int64_t image) {
    for (int64_t y = 0; y < shape_.height; ++y)
      std::copy_n(batch + Offset(image, y), Run(), Row(y));
  }

  void Store(float* batch, int64_t image) const {
    for (int64_t y = 0; y < shape_.height; ++y)
      std::copy_n(Row(y), Run(), batch + Offset(image, y));
  }

 private:
  int64_t Run() const { return shape_.width * shape_.in_channels; }
  int64_t Offset(int64_t image, int64_t y) const { return (image * shape_.height + y) * Run(); }
  float* Row(int64_t y) const {
    return values_ + ((y + 1) * (shape_.width + 2) + 1) * shape_.in_channels;
  }

  ConvShape shape_;
  at::Tensor buffer_;
  float* values_;
};

// NOLINTBEGIN(readability-identifier-naming): autograd calls these by name.
class FusedBlock : public torch::autograd::Function<FusedBlock> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& given,
                            const at::Tensor& weight, const at::Tensor& bias,
                            at::MemoryFormat format) {
    const at::Tensor input = given.contiguous(kChannelsLast);
    const ConvShape shape = ShapeOf(input, weight);
    const at::Tensor packed = weight.unflatten(0, {-1, 16}).permute({0, 3, 4, 2, 1}).contiguous();
    const at::Tensor pooled =
        at::empty({input.size(0), shape.out_channels, shape.height / 2, shape.width / 2},
                  input.options(), kChannelsLast);
    const at::Tensor winners = at::empty({pooled.numel()}, at::kByte);
    at::parallel_for(0, input.size(0), 1, [&](int64_t begin, int64_t end) {
      PaddedImage padded(shape);
      for (int64_t image = begin; image < end; ++image) {
        padded.Load(input.data_ptr<float>(), image);
        const int64_t at = image * shape.PooledValues();
        ConvForward(shape, padded.values(), packed.data_ptr<float>(), bias.data_ptr<float>(),
                    pooled.data_ptr<float>() + at, winners.data_ptr<uint8_t>() + at);
      }
    });
    context->save_for_backward({input, weight, winners});
    return LaidOut(pooled, format);
  }

  static variable_list backward(AutogradContext* context, const variable_list& outputs) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    const at::Tensor weight = saved[1].contiguous(kChannelsLast);
    const at::Tensor gradient = LaidOut(outputs[0], kChannelsLast);
    const ConvShape shape = ShapeOf(input, weight);
    const int64_t images = input.size(0);
    const int64_t groups = (images + kGroup - 1) / kGroup;
    const at::Tensor weight_sums = at::zeros({groups, shape.WeightValues()});
    const at::Tensor bias_sums = at::zeros({groups, shape.out_channels});
    at::Tensor input_sums;
    if (context->needs_input_grad(0))
      input_sums = at::empty(input.sizes(), input.options(), kChannelsLast);
    at::parallel_for(0, groups, 1, [&](int64_t begin, int64_t end) {
      PaddedImage padded(shape);
      PaddedImage padded_sums(shape);
      for (int64_t image = begin * kGroup; image < std::min(end * kGroup, images); ++image) {
        padded.Load(input.data_ptr<float>(), image);
        const int64_t at = image * shape.PooledValues();
        ConvBackward(
            shape, padded.values(), weight.data_ptr<float>(), gradient.data_ptr<float>() + at,
            saved[2].data_ptr<uint8_t>() + at,
            {.weights = weight_sums.data_ptr<float>() + image / kGroup * shape.WeightValues(),
             .bias = bias_sums.data_ptr<float>() + image / kGroup * shape.out_channels,
             .input = input_sums.defined() ? padded_sums.values() : nullptr});
        if (!input_sums.defined()) continue;
        padded_sums.Store(input_sums.data_ptr<float>(), image);
        padded_sums.Clear();
      }
    });
    const at::Tensor total = weight_sums.sum(0);
    return {input_sums,
            HasWideInput(shape) ? total.view({shape.out_channels, 3, 3, -1}).permute({0, 3, 1, 2})
                                : total.view({3, 3, -1, shape.out_channels}).permute({3, 2, 0, 1}),
            bias_sums.sum(0), at::Tensor()};
  }
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

at::Tensor CpuOperators::ConvBlock(const at::Tensor& x, const at::Tensor& weight,
                                   const at::Tensor& bias, at::MemoryFormat format) const {
  if (Takes(x) && ConvKernelsApply(ShapeOf(x, weight), x.requires_grad()))
    return FusedBlock::apply(x, weight, bias, format);
  return Operators::ConvBlock(x, weight, bias, format);
}

}  // namespace regatta
