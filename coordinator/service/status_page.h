#pragma once

#include <string>
#include <thread>

#include "common/rpc/http_server.h"
#include "coordinator/core/timelines.h"
#include "coordinator/service/cluster_runner.h"

namespace regatta {

// The read-only page in page/, and the JSON that it asks for. Thread-safe.
class StatusPage {
 public:
  explicit StatusPage(ClusterRunner& runner);
  ~StatusPage();

  absl::StatusOr<Page> Get(const std::string& path);
  // Adds the time that each worker has spent in each phase to the metrics.
  void Collect(Metrics& metrics);

 private:
  Page Overview();
  // `text` is an id, a name or the start of an id.
  absl::StatusOr<Page> Details(const std::string& text);

  ClusterRunner& runner_;
  Mutex mu_;
  Timelines timelines_ ABSL_GUARDED_BY(mu_);
  Latch stopping_;
  std::thread sampler_;
};

}  // namespace regatta
