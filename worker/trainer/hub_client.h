#pragma once

#include <functional>

#include "common/rpc/client.h"
#include "regatta/v1/hub.grpc.pb.h"
#include "worker/training/bundle.h"

namespace regatta {

// One task's calls to the coordinator. Each is repeated while the coordinator cannot be reached,
// for as long as `patience`, and a few times if a transfer is damaged. Aborted means that the task
// is no longer wanted.
class HubClient {
 public:
  // `tick` is called whenever something moves.
  HubClient(v1::HubService::Stub& stub, v1::TaskRef task, Canceller& canceller,
            absl::Duration patience, std::function<void()> tick)
      : stub_(stub),
        task_(std::move(task)),
        canceller_(canceller),
        patience_(patience),
        tick_(std::move(tick)) {}

  // The task's model, on the host.
  absl::StatusOr<State> Fetch();
  // The same, through the file `spool` if that is not empty.
  absl::StatusOr<Bundle> Fetch(const Path& spool);
  // The bytes of its TorchScript file.
  absl::StatusOr<std::string> FetchModule();
  absl::StatusOr<v1::LeaseResponse> Lease(uint32_t sequence);
  // `tensors` may be empty.
  absl::Status Submit(v1::TaskResult result, const Bundle& tensors);

 private:
  absl::Status Receive(const std::function<absl::Status(const Layout&, const NextChunk&)>& take,
                       bool module = false);
  absl::Status Retry(absl::Duration timeout,
                     const std::function<absl::Status(grpc::ClientContext&)>& attempt);

  v1::HubService::Stub& stub_;
  v1::TaskRef task_;
  Canceller& canceller_;
  absl::Duration patience_;
  std::function<void()> tick_;
};

}  // namespace regatta
