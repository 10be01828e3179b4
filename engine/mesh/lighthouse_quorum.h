#pragma once

#include <memory>
#include <string>
#include <thread>

#include "common/rpc/client.h"
#include "engine/mesh/quorum.h"
#include "regatta/v1/mesh.grpc.pb.h"

namespace regatta {

// A replica's Replicate stream to the lighthouse. From the first request on, a thread of its own
// reads it and reconnects, until it is destroyed.
class LighthouseQuorum final : public Quorum {
 public:
  struct Options {
    std::string lighthouse;
    // The numeric address on which this replica listens for its peers.
    std::string host;
    // How long to wait for a peer's state while nothing arrives.
    absl::Duration patience;
    std::function<bool()> draining;
    std::function<bool()> pausing;
  };

  explicit LighthouseQuorum(Options options);
  ~LighthouseQuorum() override { Close(); }

  // The other replicas go on without this one.
  void Close();

  // The request is sent again on each new connection.
  absl::Status Send(const v1::ReplicateRequest& request) override;
  // The last response stands while the lighthouse cannot be reached.
  Replica::Response Await(const Replica::Response& seen, absl::Duration limit) override;
  bool draining() const override { return options_.draining(); }
  bool pausing() const override { return options_.pausing(); }
  bool CutsShort(bool /*evaluating*/) const override { return pausing(); }
  std::optional<Seat> SeatIn(const v1::Attempt& attempt, int rank) override;
  absl::StatusOr<std::unique_ptr<HealingSource>> Offer(const v1::Attempt& attempt, int rank,
                                                       CommittedState state) override;
  absl::StatusOr<CommittedState> Receive(const v1::Attempt& attempt, int source,
                                         const KeepWaiting& keep_waiting) override;
  absl::StatusOr<std::vector<size_t>> Probe(const v1::Attempt& attempt,
                                            const KeepWaiting& keep_waiting) override;

 private:
  using Stream = grpc::ClientReaderWriter<v1::ReplicateRequest, v1::ReplicateResponse>;

  void StayConnected();
  absl::Status Converse();
  void Publish(v1::ReplicateResponse response);
  std::shared_ptr<Rendezvous> RendezvousOf(const v1::Attempt& attempt) const;
  RendezvousKey HealingKey(const v1::Attempt& attempt, int source) const;

  const Options options_;
  const std::shared_ptr<v1::MeshService::Stub> stub_;
  Canceller canceller_;
  mutable Mutex writing_;
  v1::ReplicateRequest request_ ABSL_GUARDED_BY(writing_);
  Stream* stream_ ABSL_GUARDED_BY(writing_) = nullptr;
  Mutex mu_;
  Condition arrived_;
  Replica::Response latest_ ABSL_GUARDED_BY(mu_) = std::make_shared<v1::ReplicateResponse>();
  std::thread thread_;
};

}  // namespace regatta
