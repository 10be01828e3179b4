#pragma once

#include <memory>

#include "regatta/v1/status.pb.h"
#include "worker/daemon/driver_library.h"

namespace regatta {

// Asks NVIDIA's management library about a GPU once a second. It does so from a thread of its own,
// which nothing waits for, because the library can hang on a faulty card.
class GpuMeter {
 public:
  // For a CPU, the meter does nothing.
  explicit GpuMeter(const v1::Device& device, const char* library = DriverLibrary::kNvml);

  // Empty if there is no recent answer. May be called from any thread.
  v1::GpuUsage Latest() const;

 private:
  struct Reading;
  std::shared_ptr<Reading> reading_;
};

}  // namespace regatta
