// Matrix products outside the graph, by SmallProduct where it suits them and otherwise by ATen.
#pragma once

#include <ATen/core/Tensor.h>

namespace regatta {

at::Tensor Multiply(const at::Tensor& left, const at::Tensor& right);
void MultiplyInto(at::Tensor out, const at::Tensor& left, const at::Tensor& right);
// `out` may be of a wider type.
void AddProduct(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right);

}  // namespace regatta
