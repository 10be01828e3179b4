#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/base/process.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// The worker processes of `coordinator run`. They end with this object, or with the thread that
// uses it.
class LocalWorkers {
 public:
  struct Options {
    std::string coordinator;
    uint32_t threads = 1;
    std::string device;
    bool plain = false;
    Path data_dir;
    Path state_dir;
    // The rest are for a script: where its files are, and what runs it.
    Path script_dir;
    std::string python;
    // Instead, a socket to the script that has started us. Its worker is not started again.
    std::optional<int> caller;
  };

  // One per slot, with the ids and labels that the job asks for.
  LocalWorkers(const v1::JobSpec& spec, const Options& options);
  ~LocalWorkers();

  // Starts each worker that is not running. Fails once one keeps failing by itself, or while they
  // are `starting` at its first failure: what keeps a worker from joining would do so again.
  // Aborted once a caller or its worker has gone.
  absl::Status Tend(bool starting);
  std::vector<std::string> ids() const;

 private:
  struct Slot {
    std::string id;
    ChildOptions options;
    std::unique_ptr<Child> child;
    int failures = 0;
  };

  std::vector<Slot> slots_;
  std::optional<int> caller_;
};

}  // namespace regatta
