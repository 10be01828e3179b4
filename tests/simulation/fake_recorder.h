#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "engine/mesh/replica.h"
#include "tests/simulation/mesh_host.h"

namespace regatta::simulation {

// Sends one task's reports and checkpoints as the engine's Recorder does: one call at a time, and
// checkpoints first. It stops when it is destroyed.
class FakeRecorder : public std::enable_shared_from_this<FakeRecorder> {
 public:
  FakeRecorder(const MeshHost& host, const v1::Task& task)
      : host_(host), ref_(task.ref()), stored_round_(task.replicate().checkpoint().round()) {}

  void Report(const v1::MeshProgress& progress);
  // Without a model, the coordinator has that round's already.
  void Store(const internal::TrackerState& state, std::optional<uint32_t> model);
  ArchiveStanding standing() const;
  // Whether a checkpoint has yet to be delivered.
  bool storing() const { return !checkpoints_.empty(); }

 private:
  struct Record {
    v1::RecordRequest request;
    Upload upload;
  };

  std::shared_ptr<Record> RecordOf(const v1::MeshProgress& progress) const;
  void SendNext();
  void OnAnswer(const std::shared_ptr<Record>& record, const absl::Status& status,
                uint64_t stored_round);

  const MeshHost& host_;
  v1::TaskRef ref_;
  std::shared_ptr<Record> report_;
  std::deque<std::shared_ptr<Record>> checkpoints_;
  uint64_t stored_round_;
  bool failed_ = false;
  // When the call in hand began.
  std::optional<absl::Time> called_at_;
};

}  // namespace regatta::simulation
