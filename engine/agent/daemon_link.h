#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string_view>
#include <thread>
#include <vector>

#include "common/rpc/client.h"
#include "engine/agent/message_socket.h"
#include "regatta/internal/trainer.pb.h"

namespace regatta {

// The trainer's end of the socket to its daemon. A thread of its own takes assignments in and sends
// pulses out, whatever the main thread is busy with.
class DaemonLink {
 public:
  struct Work {
    v1::Assignment assignment;
    std::string lighthouse;
    // Cancelled when the task is no longer wanted.
    std::shared_ptr<Canceller> canceller;
  };

  // What to do when the daemon hangs up. A trainer exits at once, but a script's host has processes
  // to end first.
  enum class OnHangUp { kExit, kCancel };

  // Waits for the configuration, and has every later Dial use the credentials in it. A DaemonLink
  // is never destroyed.
  explicit DaemonLink(OnHangUp on_hang_up);

  const internal::TrainerConfig& config() const { return config_; }
  // A task that it has not given before, if one comes within `limit`.
  std::optional<Work> Next(absl::Duration limit);
  bool hung_up() const { return hung_up_; }
  // Waits for the link's thread, which ends when the daemon hangs up.
  void Join() { thread_.join(); }
  // As in Assignment.
  bool main() const { return main_; }
  // Whether the worker is to leave after its task.
  bool draining() const { return draining_; }
  // Whether a mesh is to stop, and store a checkpoint.
  bool pausing() const { return pausing_; }
  // Each call counts as progress.
  void Tick(std::string_view phase, double progress = 0);
  // With `fatal`, the process exits once the daemon has been told.
  void Fail(const v1::TaskFailure& failure, bool fatal);
  // Lines for the job's log, even where this process's output stays at the site.
  void Note(const std::vector<std::string>& lines);
  // Waits a moment for all that has been written so far to reach the coordinator.
  void FlushOutput();

 private:
  void Run();
  void OnOrder(const internal::Order& order) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const OnHangUp on_hang_up_;
  internal::TrainerConfig config_;
  Mutex mu_;
  Condition ordered_;
  MessageSocket socket_ ABSL_GUARDED_BY(mu_);
  internal::Pulse pulse_ ABSL_GUARDED_BY(mu_);
  Work current_ ABSL_GUARDED_BY(mu_);
  bool taken_ ABSL_GUARDED_BY(mu_) = true;
  uint64_t flushed_ ABSL_GUARDED_BY(mu_) = 0;
  std::atomic<bool> hung_up_ = false;
  std::atomic<bool> main_ = false;
  std::atomic<bool> draining_ = false;
  std::atomic<bool> pausing_ = false;
  std::thread thread_;
};

}  // namespace regatta
