#pragma once

#include <algorithm>
#include <chrono>

#include "absl/time/time.h"
#include "google/protobuf/duration.pb.h"
#include "google/protobuf/timestamp.pb.h"

namespace regatta {

// The time that is passed to the state machines. It never jumps, and says nothing about the date.
inline absl::Time MonotonicNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

inline absl::Duration FromProto(const google::protobuf::Duration& duration) {
  return absl::Seconds(duration.seconds()) + absl::Nanoseconds(duration.nanos());
}

inline absl::Time FromProto(const google::protobuf::Timestamp& time) {
  return absl::FromUnixSeconds(time.seconds()) + absl::Nanoseconds(time.nanos());
}

inline google::protobuf::Duration ToProto(absl::Duration duration) {
  google::protobuf::Duration proto;
  proto.set_seconds(absl::IDivDuration(duration, absl::Seconds(1), &duration));
  proto.set_nanos(static_cast<int32_t>(absl::ToInt64Nanoseconds(duration)));
  return proto;
}

inline google::protobuf::Timestamp ToProto(absl::Time time) {
  const google::protobuf::Duration since_epoch = ToProto(time - absl::UnixEpoch());
  google::protobuf::Timestamp proto;
  proto.set_seconds(since_epoch.seconds());
  proto.set_nanos(since_epoch.nanos());
  return proto;
}

// Notices that this process was itself stopped or starved, so that it does not blame others for
// the silence. It must be told the time much more often than `threshold`.
class PauseDetector {
 public:
  // How long the process was away before `now`; zero if it was not.
  absl::Duration Observe(absl::Time now, absl::Duration threshold) {
    const absl::Duration gap = now - last_;
    last_ = now;
    return gap > threshold && gap != absl::InfiniteDuration() ? gap : absl::ZeroDuration();
  }

  // Whether Observe would now find a pause.
  bool Overdue(absl::Time now, absl::Duration threshold) const { return now - last_ > threshold; }

 private:
  absl::Time last_ = absl::InfinitePast();
};

// The pauses between tries: each is twice the one before, up to a limit.
class Backoff {
 public:
  Backoff(absl::Duration first, absl::Duration longest) : first_(first), longest_(longest) {}

  absl::Duration Next() { return last_ = std::clamp(2 * last_, first_, longest_); }
  void Reset() { last_ = absl::ZeroDuration(); }

 private:
  absl::Duration first_;
  absl::Duration longest_;
  absl::Duration last_;
};

}  // namespace regatta
