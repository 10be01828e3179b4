#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

namespace regatta {

// torch.autocast, for a scope. With float32 it does nothing. Scopes do not nest.
class Autocast {
 public:
  Autocast(c10::DeviceType device, c10::ScalarType type);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  c10::DeviceType device_;
  bool enabled_;
};

}  // namespace regatta
