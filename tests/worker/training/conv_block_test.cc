#include "worker/native/models/cpu_operators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/max_pool2d.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace regatta {
namespace {

at::Tensor ConvBlock(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     at::MemoryFormat format = at::MemoryFormat::ChannelsLast) {
  return OwnCpuOperators().ConvBlock(input, weight, bias, format);
}

struct Case {
  int64_t images;
  int64_t in_channels;
  int64_t height;
  int64_t width;
  int64_t out_channels;
};

using Block = at::Tensor (*)(const at::Tensor&, const at::Tensor&, const at::Tensor&,
                             at::MemoryFormat);

// As the PyTorch module has it: ReLU, then the pool.
at::Tensor PlainBlock(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      at::MemoryFormat /*format*/) {
  return at::max_pool2d(at::conv2d(input, weight, bias, {1, 1}, {1, 1}).relu(), {2, 2});
}

// The output, then the gradients. Small whole numbers make every sum exact, and ties common.
std::vector<at::Tensor> Results(Block block, const Case& c, bool whole_numbers) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const auto draw = [&](at::IntArrayRef shape) {
    const at::Tensor values = at::empty(shape).uniform_(-2, 2, generator);
    return whole_numbers ? values.round() : values;
  };
  const at::Tensor input =
      draw({c.images, c.in_channels, c.height, c.width}).requires_grad_(c.in_channels > 3);
  const at::Tensor weight = draw({c.out_channels, c.in_channels, 3, 3}).requires_grad_();
  const at::Tensor bias = draw({c.out_channels}).requires_grad_();
  const at::Tensor output =
      block(input, weight, bias,
            c.images % 2 == 0 ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast);
  output.backward(draw(output.sizes()));
  std::vector<at::Tensor> results = {output, weight.grad(), bias.grad()};
  if (input.requires_grad()) results.push_back(input.grad());
  return results;
}

TEST(ConvBlock, EqualsAtenExactlyWhereSumsAreExactTiesIncluded) {
  for (const Case& c : {Case{9, 1, 28, 28, 32}, Case{17, 32, 14, 14, 64}, Case{3, 3, 7, 10, 32},
                        Case{1, 32, 3, 5, 64}, Case{2, 64, 2, 2, 16}, Case{2, 5, 6, 6, 16}}) {
    const std::vector<at::Tensor> ours = Results(ConvBlock, c, true);
    const std::vector<at::Tensor> theirs = Results(PlainBlock, c, true);
    for (size_t i = 0; i < theirs.size(); ++i) {
      EXPECT_TRUE(ours[i].equal(theirs[i])) << "result " << i << ", channels " << c.in_channels;
    }
  }
}

TEST(ConvBlock, GivesTheSameBitsOnAnyNumberOfThreads) {
  const Case c{37, 32, 14, 14, 64};
  at::set_num_threads(1);
  const std::vector<at::Tensor> one = Results(ConvBlock, c, false);
  at::set_num_threads(3);
  const std::vector<at::Tensor> three = Results(ConvBlock, c, false);
  for (size_t i = 0; i < one.size(); ++i) EXPECT_TRUE(one[i].equal(three[i])) << i;
}

TEST(ConvBlock, DoesNotHideANan) {
  const at::Tensor input = at::empty({1, 1, 4, 4}).fill_(1);
  input[0][0][0][0] = NAN;
  const at::Tensor output =
      ConvBlock(input, at::empty({32, 1, 3, 3}).fill_(1), at::empty({32}).zero_());
  EXPECT_TRUE(output[0][0][0][0].isnan().item<bool>());
  EXPECT_EQ(output[0][0][1][1].item<float>(), 9);
}

}  // namespace
}  // namespace regatta
