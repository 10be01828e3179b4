#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <gtest/gtest.h>

#include <ATen/ops/conv2d.h>
#include <array>
#include <vector>
#include "worker/native/cpu_kernels/relayout.h"
#include "worker/native/models/cpu_operators.h"

namespace regatta {
namespace {

// Small whole numbers make every sum exact.
at::Tensor Draw(at::IntArrayRef shape) { return at::empty(shape).uniform_(-2, 2).round(); }

TEST(Product, EqualsAtenAcrossBlocksAndTheirRemainders) {
  at::set_num_threads(1);
  for (const auto& [rows, depth, columns] : std::vector<std::array<int64_t, 3>>{
           {199, 600, 272}, {97, 65, 1024}, {5, 9000, 16}, {3, 0, 16}, {7, 9, 21}, {2, 3, 1040}}) {
    for (const at::Tensor& left : {Draw({rows, depth}), Draw({depth, rows}).t()}) {
      const at::Tensor right = Draw({depth, columns});
      EXPECT_TRUE(Multiply(left, right).equal(left.mm(right))) << depth;
      const at::Tensor sum = Draw({rows, columns});
      const at::Tensor expected = sum.addmm(left, right);
      OwnCpuOperators().Product(sum, left, right, /*add=*/true);
      EXPECT_TRUE(sum.equal(expected)) << depth;
    }
  }
}

TEST(Relayout, EqualsAtenAcrossTilesAndTheirRemainders) {
  for (const at::Tensor& other :
       {Draw({131, 70}).t(), Draw({3, 1}).t(), Draw({9, 8}).slice(1, 0, 8, 2), Draw({0, 5}).t(),
        Draw({3, 9, 11, 66}).permute({0, 3, 1, 2}), Draw({2, 3, 4, 5}).transpose(0, 1)}) {
    EXPECT_TRUE(LaidOut(other).is_contiguous());
    EXPECT_TRUE(LaidOut(other).equal(other)) << other.sizes();
    const at::Tensor values = at::empty(other.sizes()).uniform_();
    CopyInto(other, values);
    EXPECT_TRUE(other.equal(values)) << other.sizes();
    EXPECT_TRUE(LaidOut(other).equal(values)) << other.sizes();
  }
}

TEST(PointwiseConv, EqualsAtenWithItsGradients) {
  at::set_num_threads(1);
  const at::Tensor images = Draw({3, 48, 5, 7}).contiguous(at::MemoryFormat::ChannelsLast);
  const at::Tensor filters = Draw({80, 48, 1, 1});
  const at::Tensor gradient = Draw({3, 80, 5, 7});
  const auto results = [&](const auto& convolve) {
    const at::Tensor x = images.clone().requires_grad_();
    const at::Tensor w = filters.clone().requires_grad_();
    const at::Tensor y = convolve(x, w);
    y.backward(gradient);
    return std::vector{y, x.grad(), w.grad()};
  };
  const std::vector<at::Tensor> ours = results([](const at::Tensor& x, const at::Tensor& w) {
    return OwnCpuOperators().PointwiseConv(x, w);
  });
  const std::vector<at::Tensor> theirs =
      results([](const at::Tensor& x, const at::Tensor& w) { return at::conv2d(x, w); });
  for (size_t i = 0; i < ours.size(); ++i) EXPECT_TRUE(ours[i].equal(theirs[i])) << i;
}

}  // namespace
}  // namespace regatta
