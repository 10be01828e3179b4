#pragma once

#include <memory>
#include <optional>

#include "common/results/attachments.h"
#include "engine/fixed/signed_rendezvous.h"
#include "engine/mesh/host_group.h"
#include "engine/mesh/session.h"
#include "worker/launch/checkpoint_folder.h"
#include "worker/launch/meeting.h"

namespace regatta {

// What trains in one rank of a launch: a built-in model, or a script. Every rank calls the methods
// in the order in which they are declared.
class RankTrainer {
 public:
  virtual ~RankTrainer() = default;

  // Calls `life`, which is the rank's whole work, and turns the trainer's exceptions into a status.
  virtual absl::Status Guarded(const std::function<absl::Status()>& life) { return life(); }

  // Is called only if there are several ranks.
  virtual absl::StatusOr<std::unique_ptr<LaunchStore>> OpenStore(const Meeting& meeting) = 0;
  // The group lives as long as the trainer.
  virtual absl::StatusOr<HostGroup*> Connect(const Seat& seat) = 0;

  // Describes this rank's data. `stored` is the checkpoint that the launch is likely to go on from,
  // or null.
  virtual absl::StatusOr<v1::DataSummary> LoadData(const internal::LaunchRecord* stored) = 0;
  // Valid after LoadData: the job, with the fields that a pretrained model gives.
  virtual const v1::JobSpec& job() const = 0;
  // Valid after LoadData: whether the learning rate's schedule depends on the job's length.
  virtual bool schedule_has_end() const = 0;
  virtual absl::Status Adopt(const v1::DataSummary& agreed) = 0;
  virtual absl::StatusOr<Replicable*> Build(const Plan& plan, const v1::DataSummary& agreed) = 0;
  // Is called if there is no checkpoint, and returns the tensors of round 0 on rank 0. Only that
  // rank has `given`, the job's `init_from`, and a `scratch` file to use.
  virtual absl::StatusOr<TensorSource> Beginning(std::optional<TensorReader> given,
                                                 const Path& scratch) = 0;

  // Adds to the tracker what the committed steps have yet to report.
  virtual absl::Status Settle(ProgressTracker& /*tracker*/) { return absl::OkStatus(); }
  // For --profile: the time spent on waits for the other ranks, and the most memory held.
  virtual absl::Duration Waited() = 0;
  virtual uint64_t PeakMemory() const = 0;

  // Is called once the last round is stored. Does what is left to do, and returns the files that
  // the results need beside the model. Only rank 0 has a folder.
  virtual absl::StatusOr<Attachments> Finish(const CheckpointFolder* folder,
                                             const v1::MeshProgress& last) = 0;
};

}  // namespace regatta
