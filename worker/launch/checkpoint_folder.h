#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "common/results/results_folder.h"
#include "common/tensor/tensor_file.h"
#include "storage/checkpoint_store.h"
#include "worker/launch/checkpoint_identity.h"
#include "worker/launch/checkpoint_record.h"

namespace regatta {

// The checkpoints of a launch, in `checkpoints/` of its results folder. Only rank 0 has one.
//
//   launch.db                 the catalog: each checkpoint's progress, and all the metrics
//   round-N.safetensors       the model after round N, and the optimisers' state
//   round-N.record            the job, data and starting weights that round N was trained under
//   out/                      a script's files, which are not this class's
//   next.part, record.part    files being written
//   lock                      marks the folder as a launch's
//
// Invariants: a round is a checkpoint once the catalog lists it, and both its files are on disk
// before that. The files of any other round are removed by the time the next checkpoint is stored.
class CheckpointFolder {
 public:
  struct Checkpoint {
    LaunchRecord record;
    TensorReader tensors;
  };

  // The caller must hold the results folder. A folder of format 1 is migrated. InvalidArgument if
  // no launch wrote the files there, or a newer Regatta did.
  static absl::StatusOr<CheckpointFolder> Open(const Path& out);

  // Like ResultsFolder::CheckOwner. If the folder has another job's checkpoints, the error also
  // says how that job differs, since the user may have meant to go on from them. Any rank may call
  // this.
  static absl::Status CheckOwner(const internal::LaunchOrder& order);

  // The latest record that can be read, if it is of this job. Its tensors are not checked.
  std::optional<LaunchRecord> Peek(const internal::LaunchOrder& order) const;
  // Chooses the latest intact checkpoint to go on from, with a warning for each damaged one. The
  // returned record has the job as it was at that checkpoint. InvalidArgument if the checkpoints
  // are not of the job, data and starting weights in `own`, or are past that job's end, unless
  // `overwrite` allows them to be removed.
  absl::StatusOr<std::optional<Checkpoint>> Resume(const LaunchRecord& own, bool overwrite);

  // Where the next checkpoint's tensors are to be written.
  Path Scratch() const { return folder_ / kLaunchTensorScratch; }
  // Stores the tensors in Scratch() as a checkpoint. Call it only after Resume. The tracker's lines
  // of metrics must be closed, cover at least the rounds since the latest checkpoint, and end with
  // this round. For the latest checkpoint's own round, this does only what AddEvaluation does.
  absl::Status Add(const LaunchRecord& record);
  // Records the evaluation of the latest checkpoint, whose job and schedule stay as they are.
  absl::Status AddEvaluation(const LaunchRecord& record);

  // The latest checkpoint, as of the last call of Resume, Add or AddEvaluation.
  const LaunchRecord& latest() const { return latest_; }
  // The checkpoint with the lowest finite evaluation loss, if there is one.
  std::optional<LaunchRecord> Best() const;
  bool empty() const;
  // The tensors of latest() or Best().
  absl::StatusOr<TensorReader> OpenTensors(const LaunchRecord& record) const;
  // Writes the model and metrics of latest() or Best() into `staging`.
  absl::Status Export(const LaunchRecord& record, const Path& staging) const;

 private:
  CheckpointFolder(Path folder, std::unique_ptr<Catalog> catalog)
      : folder_(std::move(folder)), catalog_(std::move(catalog)) {}

  CheckpointStore store() const { return {*catalog_, kLaunchJobId, folder_}; }
  absl::StatusOr<std::optional<LaunchRecord>> LatestReadable() const;
  // Empties the folder if `own` may overwrite it. Otherwise returns an error that says what the
  // folder `holds`.
  absl::Status OverwriteOrRefuse(const LaunchRecord& own, bool overwrite, std::string_view holds);
  // Removes the files of the rounds before `end` that are not checkpoints.
  void RemoveUnlisted(uint64_t end) const;

  Path folder_;
  std::unique_ptr<Catalog> catalog_;
  LaunchRecord latest_;
};

}  // namespace regatta
