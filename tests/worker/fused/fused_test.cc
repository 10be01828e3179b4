// The fused operators against PyTorch's in float32. A CUDA build runs them on its GPU, and any
// other under the emulator.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>

#include "worker/native/cuda/fused/fused_operators.h"
#include "worker/native/models/autocast.h"

namespace regatta {
namespace {

using Tensors = std::vector<at::Tensor>;
using Operation = std::function<Tensors(const Operators& ops, const Tensors& inputs)>;

at::Device Place() { return at::hasCUDA() ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU); }

at::Tensor Narrow(at::IntArrayRef shape) { return at::randn(shape).to(at::kBFloat16); }
// float32 values that bfloat16 holds exactly.
at::Tensor Wide(at::IntArrayRef shape) { return Narrow(shape).to(at::kFloat); }
at::Tensor Images(at::IntArrayRef shape) {
  return Narrow(shape).contiguous(at::MemoryFormat::ChannelsLast);
}

// Each value is within one rounding to its own type, and a little of the tensor's usual size.
testing::AssertionResult Close(const at::Tensor& found, const at::Tensor& wanted, double slack) {
  if (found.sizes() != wanted.sizes()) return testing::AssertionFailure() << "another shape";
  const double rounding = found.scalar_type() == at::kBFloat16 ? 0x1p-8 : 1e-5;
  const at::Tensor exact = wanted.detach().to(at::kDouble);
  const at::Tensor error = found.detach().cpu().to(at::kDouble).sub(exact).abs();
  const at::Tensor allowed = exact.abs().mul(rounding).add(exact.square().mean().sqrt().mul(slack));
  if (error.le(allowed).all().item<bool>()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "off by " << error.max().item<double>();
}

class Fused : public testing::Test {
 protected:
  void SetUp() override {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    generator.set_current_seed(1);
  }

  // Compares the outputs, and the gradients of all the inputs. `slack` is for operators that round
  // on the way, and not only at their end.
  void Compare(const Tensors& inputs, const Operation& operation, double slack = 2e-5) const {
    Tensors ours;
    Tensors theirs;
    for (const at::Tensor& input : inputs) {
      ours.push_back(input.to(Place()).clone().requires_grad_());
      theirs.push_back(input.to(at::kFloat).clone().requires_grad_());
    }
    Tensors found;
    {
      const Autocast autocast(Place().type(), at::kBFloat16);
      found = operation(fused_, ours);
    }
    const Tensors wanted = operation(AtenOperators(), theirs);
    Tensors our_gradients;
    Tensors their_gradients;
    for (size_t i = 0; i < wanted.size(); ++i) {
      EXPECT_TRUE(Close(found[i], wanted[i], slack)) << "output " << i;
      their_gradients.push_back(Wide(wanted[i].sizes()));
      our_gradients.push_back(their_gradients[i].to(found[i].options()));
    }
    EXPECT_EQ(IsOurs(found.back()), expect_fused_) << found.back().grad_fn()->name();
    torch::autograd::backward(found, our_gradients);
    torch::autograd::backward(wanted, their_gradients);
    for (size_t i = 0; i < inputs.size(); ++i)
      EXPECT_TRUE(Close(ours[i].grad(), theirs[i].grad(), slack)) << "the gradient of input " << i;
  }

  static bool IsOurs(const at::Tensor& output) {
    std::shared_ptr<torch::autograd::Node> node = output.grad_fn();
    if (node->name() == "TransposeBackward0") node = node->next_edge(0).function;
    return node->name().find("fused") != std::string::npos;
  }

  FusedOperators fused_;
  bool expect_fused_ = true;
};

TEST_F(Fused, Activations) {
  Compare({Narrow({3, 696}).mul(4)},
          [](const Operators& ops, const Tensors& in) { return Tensors{ops.Gelu(in[0])}; });
  Compare({Narrow({3, 696}).mul(4), Narrow({3, 696})}, [](const Operators& ops, const Tensors& in) {
    return Tensors{ops.SwiGlu(in[0], in[1])};
  });
}

TEST_F(Fused, AWidthThatTheKernelsDoNotTakeGoesToAten) {
  expect_fused_ = false;
  Compare(
      {Narrow({3, 21})},
      [](const Operators& ops, const Tensors& in) { return Tensors{ops.Gelu(in[0])}; }, 1e-3);
}

TEST_F(Fused, ResidualSum) {
  Compare({Wide({5, 520}), Narrow({5, 520})}, [](const Operators& ops, const Tensors& in) {
    return Tensors{ops.AddResidual(in[0], in[1])};
  });
}

TEST_F(Fused, LayerNormAndRmsNormWithAndWithoutASum) {
  // More rows than blocks, a width below a warp's, one that ends within a warp, and the widest.
  for (const auto& [rows, width] : {std::pair{1030, 8}, {5, 768}, {3, 968}, {2, 4096}}) {
    SCOPED_TRACE(width);
    const Tensors inputs = {Wide({rows, width}).add(3), Wide({width}), Narrow({rows, width}),
                            Wide({width})};
    // Two inputs are RMSNorm, three add a delta, and four are LayerNorm.
    for (const int count : {2, 3, 4}) {
      Compare({inputs.begin(), inputs.begin() + count}, [](const Operators& ops, Tensors in) {
        in.resize(4);
        const auto [sum, normed] = ops.AddAndNorm(in[0], in[2], in[1], in[3], 1e-5);
        return Tensors{sum.mul(1), normed};
      });
    }
  }
}

TEST_F(Fused, ANormWhoseSumIsNotUsed) {
  Compare({Wide({2, 3, 64}), Wide({64}), Wide({64})}, [](const Operators& ops, const Tensors& in) {
    return Tensors{ops.AddAndNorm(in[0], {}, in[1], in[2], 1e-5).second};
  });
}

TEST_F(Fused, RotaryPositions) {
  const at::Tensor angles = at::randn({7, 16});
  Compare({Narrow({2, 7, 3, 32})}, [&](const Operators& ops, const Tensors& in) {
    const at::Tensor near = angles.to(in[0].device());
    return Tensors{ops.Rotate(in[0].transpose(1, 2), near.cos(), near.sin())};
  });
}

TEST_F(Fused, AttentionWithGroupedHeads) {
  expect_fused_ = false;
  Compare(
      {Narrow({2, 4, 16, 64}), Narrow({2, 2, 16, 64}), Narrow({2, 2, 16, 64})},
      [](const Operators& ops, const Tensors& in) {
        return Tensors{ops.Attend(in[0], in[1], in[2], 0)};
      },
      0.05);
}

TEST_F(Fused, LinearInEveryLayout) {
  for (const auto& [rows, out] : {std::pair{300, 72}, {5, 10}}) {
    for (const bool transposed : {false, true}) {
      for (const at::Tensor& weight : {Wide({out, 24}), Wide({24, out}).t()}) {
        Compare(
            {Narrow({rows, 24}), transposed ? weight.t() : weight, Wide({out})},
            [&](const Operators& ops, const Tensors& in) {
              return Tensors{ops.Linear(in[0], in[1], in[2], transposed)};
            },
            0.01);
      }
    }
  }
}

TEST_F(Fused, BatchNormWithItsShortcutAndRelu) {
  for (const int channels : {8, 72}) {
    for (const bool relu : {false, true}) {
      const Tensors inputs = {Images({3, channels, 9, 11}), Wide({channels}), Wide({channels}),
                              Images({3, channels, 9, 11})};
      for (const int count : {3, 4}) {
        std::vector<BatchNormLayer> layers;
        Compare({inputs.begin(), inputs.begin() + count}, [&](const Operators& ops, Tensors in) {
          in.resize(4);
          const at::Tensor start = at::full({channels}, 2.0, in[1].options());
          layers.push_back({in[1], in[2], start.clone(), start, start.new_zeros({}, at::kLong)});
          return Tensors{ops.BatchNorm(in[0], layers.back(), /*measure=*/true, in[3], relu)};
        });
        EXPECT_TRUE(Close(layers[0].mean, layers[1].mean, 0));
        EXPECT_TRUE(Close(layers[0].variance, layers[1].variance, 0));
        EXPECT_EQ(layers[0].batches.item<int64_t>(), 1);
      }
    }
  }
}

TEST_F(Fused, BatchNormKeepsASmallVarianceBesideALargeMean) {
  const at::Tensor x = Images({4, 8, 16, 16}).mul(8).add(1000);
  Compare(
      {x, Wide({8}), Wide({8})},
      [](const Operators& ops, const Tensors& in) {
        return Tensors{ops.BatchNorm(in[0], {in[1], in[2]}, /*measure=*/true, {}, /*relu=*/false)};
      },
      2e-4);
}

TEST_F(Fused, MaxPoolingOfEvenAndOddSidesTiesIncluded) {
  for (const auto& [height, width] : {std::pair{8, 6}, {7, 9}, {1, 1}}) {
    Compare({Images({2, 16, height, width}).round()},
            [](const Operators& ops, const Tensors& in) { return Tensors{ops.MaxPool(in[0])}; });
  }
}

TEST_F(Fused, TheCnnsBlock) {
  // Small whole numbers, so that the convolution is exact and both sides pick the same winners.
  const auto whole = [](const at::Tensor& values) { return values.round().clamp(-2, 2); };
  for (const auto& [channels, side] : {std::pair{1, 12}, {3, 7}, {8, 6}}) {
    Compare(
        {whole(Wide({3, channels, side, side + 2})), whole(Wide({32, channels, 3, 3})),
         whole(Wide({32}))},
        [](const Operators& ops, const Tensors& in) {
          return Tensors{ops.ConvBlock(in[0], in[1], in[2], at::MemoryFormat::ChannelsLast)};
        },
        0.05);
  }
}

TEST_F(Fused, NoKernelHidesANan) {
  const Autocast autocast(Place().type(), at::kBFloat16);
  const at::Tensor x = Images({2, 8, 4, 4}).to(Place());
  x[0][0][0][0].fill_(NAN);
  const at::Tensor ones = at::full({8}, 1.0, Place());
  for (const at::Tensor& out :
       {fused_.MaxPool(x), fused_.BatchNorm(x, {ones, ones}, /*measure=*/true, {}, /*relu=*/true),
        fused_.ConvBlock(x, at::full({8, 8, 3, 3}, 1.0, Place()), ones,
                         at::MemoryFormat::Contiguous),
        fused_.Gelu(x.flatten(1))}) {
    EXPECT_TRUE(out.isnan().any().item<bool>());
  }
}

TEST_F(Fused, TokenLossWithItsGradients) {
  // The last takes two chunks.
  for (const auto& [classes, tokens] : {std::pair{5, 3}, {50257, 3}, {300, 70}}) {
    const at::Tensor hidden = Wide({2, tokens, 16}).requires_grad_();
    const at::Tensor table = Wide({classes, 16}).mul(0.25).requires_grad_();
    const at::Tensor labels = at::randint(classes, {2, tokens}, at::kLong);
    labels[0][0].fill_(classes - 1);
    const at::Tensor loss =
        at::cross_entropy_loss(hidden.flatten(0, 1).mm(table.t()), labels.flatten()).mul(2);
    loss.mul(0.5).backward();

    const at::Tensor own = table.detach().to(Place()).requires_grad_();
    for (const int times : {1, 2}) {
      const Objective found = fused_.ScoreTokens(hidden.detach().to(Place()), own,
                                                 labels.to(Place()), 0.5, at::kBFloat16);
      EXPECT_NEAR(found.loss_sum.item<double>(), loss.item<double>(), 0.02);
      const auto off = [](const at::Tensor& ours, const at::Tensor& theirs) {
        return ours.cpu().sub(theirs).norm().div(theirs.norm()).item<double>();
      };
      EXPECT_LT(off(found.root_gradient, hidden.grad()), 0.01);
      EXPECT_LT(off(own.grad(), table.grad().mul(times)), 0.01) << "gradients add up";
    }
  }
}

}  // namespace
}  // namespace regatta
