#pragma once

#include <ATen/core/Tensor.h>

namespace regatta {

// torch.autocast, for a scope. With float32 it does nothing. Scopes do not nest.
class Autocast {
 public:
  Autocast(c10::DeviceType device, c10::ScalarType type);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

  // What the present scope computes in on that kind of device: float32 outside any.
  static c10::ScalarType TypeOn(c10::DeviceType device);
  // The copy of a weight that operators in the present scope have been given, or would be.
  static at::Tensor CopyOf(const at::Tensor& weight);

 private:
  c10::DeviceType device_;
  bool enabled_;
};

}  // namespace regatta
