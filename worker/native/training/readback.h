#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>

namespace regatta {

// A tensor's value on its way to the host. Several of them, begun before the host waits for a GPU,
// all arrive within that one wait.
class Readback {
 public:
  // Reads the value that the tensor has after the kernels that are queued now. A tensor on the host
  // is not copied.
  explicit Readback(const at::Tensor& tensor)
      : host_(tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/true)) {
    if (tensor.is_cpu()) return;
    const c10::Device device = tensor.device();
    arrival_ = std::make_unique<c10::Event>(device.type());
    arrival_->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }

  // Waits for the value, unless it has arrived.
  const at::Tensor& value() const {
    if (arrival_ != nullptr && !arrival_->query()) arrival_->synchronize();
    return host_;
  }

 private:
  at::Tensor host_;
  std::unique_ptr<c10::Event> arrival_;
};

}  // namespace regatta
