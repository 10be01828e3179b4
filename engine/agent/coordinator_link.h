#pragma once

#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/base/file.h"
#include "common/rpc/client.h"
#include "regatta/v1/hub.grpc.pb.h"

namespace regatta {

// The daemon's connection to the coordinator: assignments come in, and reports go out. It
// reconnects, and repeats reports until they arrive. No method blocks.
class CoordinatorLink {
 public:
  CoordinatorLink(std::string address, v1::WorkerInfo self);
  ~CoordinatorLink();

  // Readable when Take may have something.
  int descriptor() const { return wake_.get(); }
  // The latest response, if there is a new one.
  std::optional<v1::AttendResponse> Take();
  bool connected() const;
  // Why the coordinator last refused this worker's token or id. OK if it did not.
  absl::Status refusal() const;

  void ReportFailure(const v1::TaskFailure& failure);
  void ReportDraining();
  // The jobs that the worker has files of. The answers come through TakeReleases.
  void ReportStored(const std::vector<std::string>& job_ids);
  std::vector<v1::JobRelease> TakeReleases();
  // At most a few hundred lines wait to be sent. Further lines are dropped, and one line says how
  // many.
  void ReportOutput(const std::string& job_id, const std::vector<std::string>& lines);
  // Whether all of those lines have arrived. The descriptor is readable once they have.
  bool OutputDelivered() const;

 private:
  void Attend();
  void OnResponse(v1::AttendResponse response);
  void SendReports();
  std::optional<v1::ReportRequest> NextReport();

  const std::string address_;
  const std::unique_ptr<v1::HubService::Stub> stub_;
  const Descriptor wake_;
  Canceller attending_;
  Canceller reporting_;
  mutable Mutex mu_;
  Condition due_;
  v1::AttendRequest hello_ ABSL_GUARDED_BY(mu_);
  std::optional<v1::AttendResponse> response_ ABSL_GUARDED_BY(mu_);
  bool connected_ ABSL_GUARDED_BY(mu_) = false;
  absl::Status refusal_ ABSL_GUARDED_BY(mu_);
  // The next report. The last failure and the wish to drain stay in it, as repeating them does no
  // harm.
  v1::ReportRequest report_ ABSL_GUARDED_BY(mu_);
  std::vector<v1::JobRelease> releases_ ABSL_GUARDED_BY(mu_);
  bool report_due_ ABSL_GUARDED_BY(mu_) = false;
  bool output_in_flight_ ABSL_GUARDED_BY(mu_) = false;
  size_t dropped_lines_ ABSL_GUARDED_BY(mu_) = 0;
  std::thread attender_;
  std::thread reporter_;
};

}  // namespace regatta
