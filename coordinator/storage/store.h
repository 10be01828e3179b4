#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/tensor/tensor_file.h"
#include "coordinator/core/disk_op.h"
#include "storage/catalog.h"
#include "storage/checkpoint_store.h"

namespace regatta {

// The coordinator's state folder:
//
//   regatta.db                              jobs, rounds and logs
//   jobs/ID/init.safetensors                the job's `init_from`, and its files
//   jobs/ID/outputs.safetensors             what its script wrote for the results
//   jobs/ID/attachments.safetensors         files for its results, such as a tokenizer's
//   jobs/ID/round-N.safetensors             the model after round N, and the optimisers' state
//   spool/                                  uploads and files being written; emptied at the start
//   lock, reserve
//
// A CheckpointStore keeps each job's rounds. A file that the catalog does not list is never
// removed, except with its job. Thread-safe, given that one job's operations come one at a time.
class Store {
 public:
  struct OpenRound {
    Progress progress;
    TensorReader reader;
    // The best stored round. Zero if no round was evaluated.
    uint64_t best_round = 0;
  };

  // FailedPrecondition if another coordinator has the folder.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const Path& folder);

  Catalog& catalog() { return *catalog_; }
  const Path& folder() const { return folder_; }
  // An error if the folder has been removed or replaced since it was opened.
  absl::Status CheckInPlace() const;

  // A name in the spool that is never given out again.
  Path NewSpoolPath();
  Path InitPath(const std::string& job_id) const;
  Path RoundPath(const std::string& job_id, uint64_t round) const;
  Path OutputsPath(const std::string& job_id) const {
    return JobFolder(job_id) / "outputs.safetensors";
  }

  // Stores a new job, with its spooled `init_from` if any. Gives its id: an earlier job's, if its
  // owner has submitted the same job with the same request id before.
  absl::StatusOr<std::string> CreateJob(const JobRecord& record, const std::optional<Path>& init);
  DiskResult Execute(const DiskOp& op);
  // Opens the round that the request asks for, and verifies the whole file.
  absl::StatusOr<OpenRound> OpenForDownload(const v1::DownloadRequest& request);
  // Opens the job's attachments, and verifies the whole file. DataLoss if they are damaged, or the
  // job's first worker sent none.
  absl::StatusOr<TensorReader> OpenAttachments(const std::string& job_id) const;

 private:
  Store(Path folder, File lock) : folder_(std::move(folder)), lock_(std::move(lock)) {}

  Path JobFolder(const std::string& job_id) const { return folder_ / "jobs" / job_id; }
  Path AttachmentsPath(const std::string& job_id) const {
    return JobFolder(job_id) / "attachments.safetensors";
  }
  CheckpointStore RoundsOf(const std::string& job_id) const {
    return {*catalog_, job_id, JobFolder(job_id)};
  }
  // Finishes the removals that a kill cut short, and warns of files that are missing or unknown.
  absl::Status Tidy();
  void ReportStrays(const std::string& job_id) const;
  // The id of the earlier job that this submission repeats. Empty if there is none.
  absl::StatusOr<std::string> FindRepeated(const JobRecord& record,
                                           const std::optional<Path>& init);
  // ResourceExhausted unless that many bytes can be written.
  absl::Status CheckRoom(uint64_t bytes);
  void TakeReserve();
  void LogRollback(const std::string& job_id, const CheckpointStore::Recovery& recovery);

  DiskResult Do(const std::string& job_id, const SaveJob& save);
  DiskResult Do(const std::string& job_id, const Restore& restore);
  DiskResult Do(const std::string& job_id, const Commit& commit);
  DiskResult Do(const std::string& job_id, const SaveEvaluation& save);
  DiskResult Do(const std::string& job_id, const SpendBudget& spend);
  DiskResult Do(const std::string& job_id, const SaveOutputs& save);
  DiskResult Do(const std::string& job_id, const AppendLog& log);
  DiskResult Do(const std::string& job_id, const DeleteJob& removal);

  Path folder_;
  File lock_;
  std::unique_ptr<Catalog> catalog_;
  std::atomic<uint64_t> spooled_ = 0;
  // Held from looking up a request id to storing it.
  Mutex creating_;
};

}  // namespace regatta
