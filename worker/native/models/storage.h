// Takes the memory from behind a tensor, and gives it some again. Its views, and the copies that
// autograd has saved of it, stay valid for when it has.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

namespace regatta {

inline void FreeStorage(const at::Tensor& tensor) {
  tensor.storage().set_data_ptr_noswap(at::DataPtr(nullptr, tensor.device()));
  tensor.storage().set_nbytes(0);
}

// The values are yet to be written. `tensor` must span all of its storage.
inline void AllocateStorage(const at::Tensor& tensor) {
  const c10::DeviceGuard on(tensor.device());
  const size_t bytes = tensor.numel() * tensor.element_size();
  tensor.storage().set_data_ptr_noswap(tensor.storage().allocator()->allocate(bytes));
  tensor.storage().set_nbytes(bytes);
}

}  // namespace regatta
