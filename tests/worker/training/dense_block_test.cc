#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include <vector>

#include "worker/native/models/cpu_operators.h"
#include "worker/native/models/dropout.h"

namespace regatta {
namespace {

void Reseed() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(5);
}

at::Tensor DenseBlock(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      double dropout) {
  return OwnCpuOperators().DenseBlock(input, weight, bias, dropout);
}

at::Tensor PlainDense(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      double dropout) {
  return Dropout(at::linear(input, weight, bias).relu(), dropout, /*training=*/true);
}

// The output, then the gradients. Small whole numbers make every sum exact.
std::vector<at::Tensor> DenseResults(decltype(&DenseBlock) block, int64_t rows, int64_t in,
                                     int64_t out) {
  Reseed();
  const auto draw = [](at::IntArrayRef shape) { return at::empty(shape).uniform_(-2, 2).round(); };
  const at::Tensor input = draw({rows, in}).requires_grad_();
  const at::Tensor weight = draw({in, out}).t().requires_grad_();
  const at::Tensor bias = draw({out}).requires_grad_();
  const at::Tensor output = block(input, weight, bias, 0.5);
  output.backward(draw(output.sizes()));
  return {output, input.grad(), weight.grad(), bias.grad()};
}

TEST(DenseBlock, EqualsAtenExactlyWhereSumsAreExact) {
  at::set_num_threads(1);
  for (const auto& [rows, in, out] :
       std::vector<std::array<int64_t, 3>>{{128, 784, 128}, {13, 7, 80}, {1, 1, 16}, {9, 30, 21}}) {
    const std::vector<at::Tensor> ours = DenseResults(DenseBlock, rows, in, out);
    const std::vector<at::Tensor> theirs = DenseResults(PlainDense, rows, in, out);
    for (size_t i = 0; i < ours.size(); ++i)
      EXPECT_TRUE(ours[i].equal(theirs[i])) << i << " of " << out;
  }
}

TEST(Dropout, KeepsTheMeanAndItsMasksAreIndependent) {
  Reseed();
  const at::Tensor ones = at::ones({1 << 20});
  const at::Tensor first = Dropout(ones, 0.2, /*training=*/true);
  const at::Tensor second = Dropout(ones, 0.2, /*training=*/true);
  const auto mean = [](const at::Tensor& values) {
    return values.mean(at::kDouble).item<double>();
  };
  EXPECT_NEAR(mean(first.eq(0)), 0.2, 0.002);
  EXPECT_NEAR(mean(first), 1, 0.003);
  EXPECT_NEAR(mean(first.mul(second)), 1, 0.004);
  for (const int64_t shift : {1, 2, 128}) EXPECT_NEAR(mean(first.mul(first.roll(shift))), 1, 0.004);
}

}  // namespace
}  // namespace regatta
