// Autocast has a source file of its own, because ATen/autocast_mode.h includes all of ATen.
#include "worker/native/models/autocast.h"

#include <ATen/autocast_mode.h>

namespace regatta {

Autocast::Autocast(c10::DeviceType device, c10::ScalarType type)
    : device_(device), enabled_(type != c10::kFloat) {
  if (!enabled_) return;
  at::autocast::set_autocast_dtype(device, type);
  at::autocast::set_autocast_enabled(device, true);
}

Autocast::~Autocast() {
  if (!enabled_) return;
  at::autocast::set_autocast_enabled(device_, false);
  // The cache holds cast copies of the weights, which are about to change.
  at::autocast::clear_cache();
}

c10::ScalarType Autocast::TypeOn(c10::DeviceType device) {
  return at::autocast::is_autocast_enabled(device) ? at::autocast::get_autocast_dtype(device)
                                                   : c10::kFloat;
}

at::Tensor Autocast::CopyOf(const at::Tensor& weight) {
  const c10::DeviceType device = weight.device().type();
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), weight, device);
}

}  // namespace regatta
