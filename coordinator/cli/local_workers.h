#pragma once

#include <memory>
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
  };

  // One per slot, with the ids and labels that the job asks for.
  LocalWorkers(const v1::JobSpec& spec, const Options& options);
  ~LocalWorkers();

  // Starts each worker that is not running. Fails once one keeps failing by itself, or while they
  // are `starting` at its first failure: what keeps a worker from joining would do so again.
  absl::Status Tend(bool starting);

 private:
  struct Slot {
    std::string id;
    ChildOptions options;
    std::unique_ptr<Child> child;
    int failures = 0;
  };

  std::vector<Slot> slots_;
};

}  // namespace regatta
