#pragma once

#include <string>
#include <thread>

#include "absl/status/status.h"
#include "common/rpc/client.h"
#include "regatta/v1/lighthouse.grpc.pb.h"

namespace regatta {

// Tells a lighthouse that this worker is alive, from a thread and a connection of its own, until
// destroyed. It reconnects by itself.
class Heartbeat {
 public:
  Heartbeat(std::string address, v1::Member member);
  ~Heartbeat();

  const std::string& address() const { return address_; }
  // A new claim goes out at once; anything else with the next beat.
  void Update(const v1::Member& member);
  // OK while the lighthouse accepts the beats. AlreadyExists while another worker has our id.
  absl::Status standing() const;
  // When the standing was last updated.
  absl::Time heard_at() const;

 private:
  void Run();
  absl::Status Beat(v1::LighthouseService::Stub& stub);
  void SetStanding(const absl::Status& standing);

  const std::string address_;
  Canceller canceller_;
  mutable Mutex mu_;
  Condition hurry_;
  v1::Member member_ ABSL_GUARDED_BY(mu_);
  bool urgent_ ABSL_GUARDED_BY(mu_) = false;
  absl::Status standing_ ABSL_GUARDED_BY(mu_) =
      absl::UnknownError("not yet known to the lighthouse");
  absl::Time heard_at_ ABSL_GUARDED_BY(mu_);
  std::thread thread_;
};

}  // namespace regatta
