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
    // Instead of those two: a socket to the caller, which is a running script that has started this
    // process. The caller's worker is never restarted.
    std::optional<int> caller;
  };

  // Prepares one worker per slot, with the ids and labels that the job asks for.
  LocalWorkers(const v1::JobSpec& spec, const Options& options);
  ~LocalWorkers();

  // Starts each worker that is not running. Fails if a worker keeps failing by itself. While the
  // workers are `starting`, one failure is enough, since whatever kept a worker from joining would
  // do so again. Aborted once a caller or its worker has gone.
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
