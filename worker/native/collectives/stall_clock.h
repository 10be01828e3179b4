#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <deque>

#include "absl/time/time.h"
#include "common/base/time.h"

namespace regatta {

// The stream on which this thread queues work for that device.
inline c10::Stream CurrentStreamOf(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Adds up the time for which a device has stood idle between Start and Stop. A GPU runs behind its
// host, so there the two moments are events in its stream.
class StallClock {
 public:
  void Start(c10::Device device) {
    device_ = device;
    if (device.is_cpu()) {
      started_ = MonotonicNow();
      return;
    }
    while (!stalls_.empty() && stalls_.front().end.query()) CountOldest();
    stalls_.emplace_back(device.type()).begin.record(CurrentStreamOf(device));
  }

  void Stop() {
    if (device_.is_cpu()) {
      total_ += MonotonicNow() - started_;
    } else {
      stalls_.back().end.record(CurrentStreamOf(device_));
    }
  }

  // The idle time so far. This waits for a GPU to reach the last Stop.
  absl::Duration Total() {
    if (!stalls_.empty() && !stalls_.back().end.query()) stalls_.back().end.synchronize();
    while (!stalls_.empty()) CountOldest();
    return total_;
  }

 private:
  struct Stall {
    explicit Stall(c10::DeviceType type)
        : begin(type, c10::EventFlag::BACKEND_DEFAULT),
          end(type, c10::EventFlag::BACKEND_DEFAULT) {}

    c10::Event begin;
    c10::Event end;
  };

  void CountOldest() {
    total_ += absl::Milliseconds(stalls_.front().begin.elapsedTime(stalls_.front().end));
    stalls_.pop_front();
  }

  c10::Device device_ = c10::kCPU;
  absl::Time started_;
  std::deque<Stall> stalls_;
  absl::Duration total_;
};

}  // namespace regatta
