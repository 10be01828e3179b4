#pragma once

#include <deque>
#include <memory>
#include <thread>

#include "engine/hub/session.h"
#include "engine/mesh/archive.h"

namespace regatta {

// Fetches the model of the session's task. It passes through the file `spool`, unless that is
// empty.
absl::StatusOr<TensorSource> FetchTensors(HubSession& session, const Path& spool);

// Sends a replica's reports and checkpoints to the coordinator from a thread of its own, for as
// long as it takes, so that training never waits for it. A checkpoint replaces one that is still
// waiting to be sent, unless that is of the best round.
class Recorder final : public Archive {
 public:
  Recorder(HubSession& session, Path spool);
  ~Recorder() override;

  absl::StatusOr<TensorSource> Fetch() override;
  void Report(const v1::MeshProgress& progress) override;
  absl::Status Amend(const internal::TrackerState& state) override;
  absl::Status Store(const internal::TrackerState& state, TensorSource tensors) override;
  Path spool() const override { return spool_; }
  ArchiveStanding standing() const override;
  // Whether a checkpoint has yet to be delivered.
  bool storing() const;

 private:
  // One call of Record.
  struct Upload {
    v1::RecordRequest first;
    TensorSource tensors;
  };

  std::shared_ptr<Upload> UploadOf(const v1::MeshProgress& progress) const;
  void Run();
  void NoteMovement();
  absl::Status Send(const Upload& upload, v1::RecordResponse& response);

  v1::HubService::Stub& stub_;
  HubSession& session_;
  const v1::TaskRef ref_;
  const Path spool_;
  Canceller canceller_;
  mutable Mutex mu_;
  Condition due_;
  // Uploads stay in these two until they are delivered or replaced.
  std::shared_ptr<const Upload> report_ ABSL_GUARDED_BY(mu_);
  std::deque<std::shared_ptr<const Upload>> checkpoints_ ABSL_GUARDED_BY(mu_);
  ArchiveStanding standing_ ABSL_GUARDED_BY(mu_);
  // When the call in hand last got further. It is in the future while there is no call.
  absl::Time moved_at_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  std::thread thread_;
};

}  // namespace regatta
