#pragma once

#include <memory>

#include "engine/fixed/signed_rendezvous.h"
#include "engine/mesh/host_group.h"
#include "engine/mesh/quorum.h"
#include "worker/host/script_link.h"

namespace regatta {

// The process group of a script's PyTorch, whose collectives the engine borrows.
class ScriptGroup final : public HostGroup {
 public:
  explicit ScriptGroup(ScriptLink& link) : link_(link) {}

  // Has the script form a group in place of its last one. `keep_waiting` decides whether the
  // script's waits go on. If it is null they always do, and the rendezvous is called on this
  // thread.
  absl::Status Join(const Seat& seat, const std::string& collectives,
                    Quorum::KeepWaiting keep_waiting);

  // Forgets `keep_waiting`. Call this before destroying what that function refers to.
  void StopAsking() {
    keep_waiting_ = nullptr;
    link_.OnPoll(nullptr);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  absl::Status Sum(const HostBytes& values, DType type) override;
  absl::Status AllGather(const HostBytes& whole) override;
  absl::Status AllToAll(const HostBytes& received, const HostBytes& parts) override;
  absl::Status Broadcast(const HostBytes& values) override;

  // What the engine's collectives have put on the wire since the last call, without framing.
  uint64_t TakeBytesSent() { return std::exchange(bytes_sent_, 0); }
  // The time that those collectives have taken so far.
  absl::Duration waited() const { return waited_; }

 private:
  absl::StatusOr<std::string> Share(const internal::StoreCall& call, Rendezvous& rendezvous) const;
  absl::Status Run(internal::Collective::Kind kind, const HostBytes& sent,
                   const HostBytes& received);

  ScriptLink& link_;
  int rank_ = 0;
  int size_ = 1;
  Quorum::KeepWaiting keep_waiting_;
  uint64_t bytes_sent_ = 0;
  absl::Duration waited_;
};

// Has the script connect to a launch's key-value store, and returns a store that works through the
// script.
absl::StatusOr<std::unique_ptr<LaunchStore>> BorrowStore(ScriptLink& link, const std::string& host,
                                                         int port);

}  // namespace regatta
