#include "worker/models/product.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <gtest/gtest.h>

#include <array>
#include <vector>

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
      AddProduct(sum, left, right);
      EXPECT_TRUE(sum.equal(expected)) << depth;
    }
  }
}

}  // namespace
}  // namespace regatta
