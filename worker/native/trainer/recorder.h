#pragma once

#include <deque>
#include <memory>
#include <thread>

#include "worker/native/strategies/replica_manager.h"
#include "worker/native/trainer/transfers.h"

namespace regatta {

// Sends a replica's reports and checkpoints from a thread of its own, for as long as it takes, so
// that training never waits for the coordinator.
class Recorder final : public Archive {
 public:
  // `spool` is as for FetchBundle.
  Recorder(HubSession& session, Path spool);
  ~Recorder() override;

  absl::StatusOr<Bundle> Fetch() override { return FetchBundle(session_, spool_); }
  void Report(const v1::MeshProgress& progress) override;
  void Store(const internal::TrackerState& course, Bundle tensors) override;
  Standing standing() const override;
  // Whether a checkpoint has yet to be delivered.
  bool storing() const;

 private:
  struct Parcel {
    v1::RecordRequest first;
    Bundle tensors;
  };

  std::shared_ptr<Parcel> Wrap(const v1::MeshProgress& progress) const;
  void Run();
  void NoteMovement();
  absl::Status Send(const Parcel& parcel, v1::RecordResponse& response);

  v1::HubService::Stub& stub_;
  HubSession& session_;
  const v1::TaskRef ref_;
  const Path spool_;
  Canceller canceller_;
  mutable Mutex mu_;
  Condition due_;
  // Until they are delivered or replaced.
  std::shared_ptr<const Parcel> report_ ABSL_GUARDED_BY(mu_);
  std::deque<std::shared_ptr<const Parcel>> checkpoints_ ABSL_GUARDED_BY(mu_);
  Standing standing_ ABSL_GUARDED_BY(mu_);
  // When the call in hand last got further. It is in the future while there is no call.
  absl::Time moved_at_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  std::thread thread_;
};

}  // namespace regatta
