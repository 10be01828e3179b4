#pragma once

#include <cstdint>
#include <optional>
#include <utility>

namespace regatta {

// Decides which state a worker starts a round of `local_sgd` or `diloco` from, where it keeps that
// in memory. It is the state of its last committed update, so any other attempt leaves no trace.
class Carry {
 public:
  enum class From {
    // It has just joined, or the job has been rolled back.
    kScratch,
    // Its last attempt has been committed, and what that left is the state to keep.
    kLastAttempt,
    kKept,
  };

  From Begin(uint64_t committed_samples) {
    const std::optional<uint64_t> before = std::exchange(kept_at_, committed_samples);
    const bool finished = std::exchange(finished_, false);
    if (!before || committed_samples < *before) return From::kScratch;
    return finished && committed_samples > *before ? From::kLastAttempt : From::kKept;
  }

  // The attempt has made an update.
  void Finish() { finished_ = true; }

 private:
  std::optional<uint64_t> kept_at_;
  bool finished_ = false;
};

}  // namespace regatta
