// Helpers that turn LibTorch's tensors into the kernels' arguments.
#pragma once

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include <optional>

#include "worker/native/cuda/kernels/kernels.h"
#include "worker/native/models/autocast.h"

namespace regatta::fused {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using torch::autograd::variable_list;
// How an autograd function takes a tensor that may be undefined.
using Optional = std::optional<at::Tensor>;

inline Optional IfDefined(const at::Tensor& x) { return x.defined() ? Optional(x) : std::nullopt; }

// Whether the fused kernels can take `x`: this is an Autocast scope of bfloat16, and `x` has the
// type `type` and a size that they accept. `packed` is the dimension along which they load values.
inline bool Fits(const at::Tensor& x, at::ScalarType type, int64_t packed = -1) {
  return Autocast::TypeOn(x.device().type()) == at::kBFloat16 && x.scalar_type() == type &&
         x.numel() > 0 && x.numel() < kernels::kMostValues && x.size(packed) % kernels::kPack == 0;
}

// `x`, or a copy of it that is contiguous and aligned.
inline at::Tensor Dense(const at::Tensor& x,
                        at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  if (!x.defined()) return x;
  const bool aligned = x.storage_offset() * x.element_size() % 16 == 0;
  return aligned ? x.contiguous(format) : x.clone(format);
}

// Null for an undefined tensor.
template <typename T = void>
T* Address(const at::Tensor& x) {
  return x.defined() ? static_cast<T*>(x.data_ptr()) : nullptr;
}

inline float* Floats(const at::Tensor& x) { return Address<float>(x); }

inline at::Tensor NewFloats(at::IntArrayRef shape, const at::Tensor& beside) {
  return at::empty(shape, beside.options().dtype(at::kFloat));
}

}  // namespace regatta::fused
