#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "common/base/time.h"

namespace regatta {

// Decides when a trainer that has not exited is no use any more. A long task is fine; only silence
// or a stall is not. It reads no clock.
class Watchdog {
 public:
  struct Limits {
    // How long the trainer may send no pulse, or before its first pulse show no sign that it is
    // loading.
    absl::Duration silence;
    // How long the trainer may make no progress.
    absl::Duration stall;
  };

  // `subject` is what its verdicts call the process.
  explicit Watchdog(absl::Time now, std::string_view subject = "the trainer")
      : subject_(subject), progressed_(now) {
    pause_.Observe(now, {});
  }

  // Loading LibTorch from a cold disk takes long, and the trainer cannot speak meanwhile.
  void OnSignOfLife(absl::Time now) { heard_ = now; }

  void OnPulse(uint64_t ticks, absl::Time now) {
    heard_ = now;
    if (std::exchange(ticks_, ticks) != ticks) progressed_ = now;
  }

  // Why the trainer should be killed, if it should. Call it often: a gap is taken for a pause of
  // the daemon itself, after which the trainer gets its full time again.
  std::optional<std::string> Check(bool has_task, Limits limits, absl::Time now) {
    const bool paused = pause_.Observe(now, limits.silence / 2) != absl::ZeroDuration();
    if (paused && heard_) heard_ = now;
    if (paused || !has_task) progressed_ = now;
    if (heard_ && now - *heard_ >= limits.silence) {
      return absl::StrCat(subject_, " was frozen for ", absl::FormatDuration(limits.silence));
    }
    if (now - progressed_ >= limits.stall) {
      return absl::StrCat(subject_, " made no progress for ", absl::FormatDuration(limits.stall),
                          " (timeouts.stall)");
    }
    return std::nullopt;
  }

 private:
  std::string_view subject_;
  PauseDetector pause_;
  std::optional<absl::Time> heard_;
  absl::Time progressed_;
  uint64_t ticks_ = 0;
};

}  // namespace regatta
