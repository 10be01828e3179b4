#pragma once

#include <cstdint>
#include <optional>
#include <utility>

namespace regatta {

// Decides which state a worker starts a round of `local_sgd` or `diloco` from, for a worker that
// keeps its state in memory. That is the state after its last committed update, so an attempt that
// did not commit leaves no trace.
class Carry {
 public:
  enum class From {
    // The worker has just joined, or the job has been rolled back.
    kScratch,
    // The worker's last attempt has been committed, so the state that it left is now the one to
    // keep.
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
