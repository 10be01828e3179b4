#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string_view>
#include <thread>

#include "common/rpc/client.h"
#include "regatta/internal/trainer.pb.h"
#include "worker/daemon/message_socket.h"

namespace regatta {

// The trainer's end of the socket to its daemon. A thread of its own takes assignments in and sends
// pulses out, whatever the main thread is busy with. The process exits when the daemon goes.
class DaemonLink {
 public:
  struct Work {
    v1::Assignment assignment;
    std::string lighthouse;
    // Cancelled when the task is no longer wanted.
    std::shared_ptr<Canceller> canceller;
  };

  // Waits for the configuration. It is never destroyed.
  DaemonLink();

  const internal::TrainerConfig& config() const { return config_; }
  // Waits for a task that it has not given before.
  Work Next();
  // Whether the worker is to leave after its task.
  bool draining() const { return draining_; }
  // Whether a mesh is to stop, and store a checkpoint.
  bool pausing() const { return pausing_; }
  // Each call counts as progress.
  void Tick(std::string_view phase, double progress = 0);
  // With `fatal`, the process exits once the daemon has been told.
  void Fail(const v1::TaskFailure& failure, bool fatal);

 private:
  [[noreturn]] void Run();
  void OnOrder(const internal::Order& order) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  internal::TrainerConfig config_;
  Mutex mu_;
  Condition assigned_;
  MessageSocket socket_ ABSL_GUARDED_BY(mu_);
  internal::Pulse pulse_ ABSL_GUARDED_BY(mu_);
  Work current_ ABSL_GUARDED_BY(mu_);
  bool taken_ ABSL_GUARDED_BY(mu_) = true;
  std::atomic<bool> draining_ = false;
  std::atomic<bool> pausing_ = false;
  std::thread thread_;
};

}  // namespace regatta
