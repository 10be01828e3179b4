// FreeStorage frees a tensor's memory, and AllocateStorage gives it new memory. The tensor's views,
// and the copies that autograd has saved of it, are valid again once it has memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

namespace regatta {

inline void FreeStorage(const at::Tensor& tensor) {
  tensor.storage().set_data_ptr_noswap(at::DataPtr(nullptr, tensor.device()));
  tensor.storage().set_nbytes(0);
}

// The new memory is uninitialised. `tensor` must span all of its storage.
inline void AllocateStorage(const at::Tensor& tensor) {
  const c10::DeviceGuard on(tensor.device());
  const size_t bytes = tensor.numel() * tensor.element_size();
  tensor.storage().set_data_ptr_noswap(tensor.storage().allocator()->allocate(bytes));
  tensor.storage().set_nbytes(bytes);
}

}  // namespace regatta
