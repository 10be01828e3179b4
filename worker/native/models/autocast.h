#pragma once

#include <ATen/core/Tensor.h>

namespace regatta {

// Like torch.autocast, for a C++ scope. With float32 it does nothing. Scopes do not nest.
class Autocast {
 public:
  Autocast(c10::DeviceType device, c10::ScalarType type);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

  // The type that the present scope computes in on that kind of device. It is float32 outside any
  // scope.
  static c10::ScalarType TypeOn(c10::DeviceType device);
  // The cast copy of a weight that operators in the present scope have been given, or would be
  // given.
  static at::Tensor CopyOf(const at::Tensor& weight);

 private:
  c10::DeviceType device_;
  bool enabled_;
};

}  // namespace regatta
