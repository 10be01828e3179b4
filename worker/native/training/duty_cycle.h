#pragma once

#include <algorithm>

#include "absl/time/time.h"

namespace regatta {

// Works out the rests that keep computing to a share of the time. It reads no clock.
class DutyCycle {
 public:
  DutyCycle(double share, absl::Time start) : share_(share), free_from_(start) {}

  // How long to rest, after a further `busy` of computing.
  absl::Duration RestAfter(absl::Duration busy, absl::Time now) {
    // Time lost to other processes is made up, but a long wait does not earn a long burst.
    free_from_ = std::max(free_from_ + busy / share_, now - kMostCredit);
    return std::max(free_from_ - now, absl::ZeroDuration());
  }

 private:
  static constexpr absl::Duration kMostCredit = absl::Milliseconds(250);

  double share_;
  absl::Time free_from_;
};

}  // namespace regatta
