#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/tensor/tensor_file.h"
#include "coordinator/aggregation/mix.h"
#include "coordinator/core/disk_op.h"
#include "storage/catalog.h"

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
// Invariant: a checkpoint's file is synced, renamed and its folder synced before the catalog names
// it, and the catalog forgets a file before it is removed. A file that the catalog does not list is
// never removed, except with its job. Thread-safe, given that one job's
// operations come one at a time.
class Store {
 public:
  struct OpenRound {
    Progress progress;
    TensorReader reader;
    // Zero if none was evaluated.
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
  // The round that the request asks for, checked through.
  absl::StatusOr<OpenRound> OpenForDownload(const v1::DownloadRequest& request);
  // Checked through. DataLoss if they are damaged, or the job's first worker sent none.
  absl::StatusOr<TensorReader> OpenAttachments(const std::string& job_id) const;

 private:
  Store(Path folder, File lock) : folder_(std::move(folder)), lock_(std::move(lock)) {}

  Path JobFolder(const std::string& job_id) const { return folder_ / "jobs" / job_id; }
  Path AttachmentsPath(const std::string& job_id) const {
    return JobFolder(job_id) / "attachments.safetensors";
  }
  absl::StatusOr<TensorReader> OpenIntact(const std::string& job_id,
                                          const Progress& progress) const;
  absl::Status ReportStrays();
  // The job that a submission repeats. Empty if none.
  absl::StatusOr<std::string> FindRepeated(const JobRecord& record,
                                           const std::optional<Path>& init);
  // Drops the rounds after `rounds[kept]`, which may be past their end.
  absl::Status GoBack(const std::string& job_id, const std::vector<Progress>& rounds, size_t kept,
                      const std::vector<std::string>& reasons);
  // Makes way for a round's file.
  static absl::Status SetAsideUnlisted(const Path& path, uint32_t digest);
  void TakeReserve();
  void Prune(const std::string& job_id, uint32_t keep);
  // Stores the attachments that came with a job's starting weights, and writes the rest to `out`.
  absl::Status TakeStart(const std::string& job_id, const Commit& commit, const Path& out);
  absl::StatusOr<Mixed> WriteModel(const std::string& job_id, const Commit& commit,
                                   const Path& out);

  DiskResult Do(const std::string& job_id, const SaveJob& save);
  DiskResult Do(const std::string& job_id, const Restore& restore);
  DiskResult Do(const std::string& job_id, const Commit& commit);
  DiskResult Do(const std::string& job_id, const SaveEvaluation& save);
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
