#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/results/manifest.h"
#include "regatta/v1/job.pb.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

// Where `run` and `launch` keep what they go on from, within the results folder.
inline constexpr std::string_view kRunStatePrefix = ".state-";
inline constexpr const char* kCheckpointsFolder = "checkpoints";
// Within that: a launch's catalog, and the files that it is still writing.
inline constexpr const char* kLaunchCatalog = "launch.db";
inline constexpr const char* kLaunchTensorScratch = "next.part";
inline constexpr const char* kLaunchRecordScratch = "record.part";
// How the key of every launch begins.
inline constexpr std::string_view kLaunchKeyPrefix = "launch:";

// A job that wants a results folder.
struct Claimant {
  // As in Manifest.
  std::string key;
  v1::JobSpec job;
  // The files and folders that it reads.
  std::vector<Path> inputs = {};
  bool overwrite = false;
  // For a launch: whether the checkpoints in this folder are its own. A launch with another key may
  // have written them, such as a shorter one. Its results folder is then this one's too.
  std::function<bool(const Path& checkpoints)> continues = nullptr;
};

// What a job reads: its file, what is uploaded from beside that, and its paths from `data_dir`.
std::vector<Path> InputsOf(const v1::JobSpec& job, const Path& job_file, const Path& data_dir);

// The one way in which results reach the disk. While it lives, no other process can use the folder.
//
// Invariants: it replaces or removes only files that Regatta wrote, as they were written, and none
// of the job's inputs. summary.json is there only beside all the files that it describes.
// Every refusal is InvalidArgument, and changes nothing.
class ResultsFolder {
 public:
  // runs/NAME, or else runs/NAME-2 and so on: this job's, or else the first that is free. With
  // `unfinished`, only `overwrite` gives one that has the job's results already.
  static Path Default(const Claimant& claimant, bool unfinished);
  // Those among these whose checkpoints a launch could go on from.
  static std::vector<Path> ContinuedBy(const Claimant& claimant);
  // Whether the folder is free, is this job's, or may be overwritten.
  static absl::Status CheckOwner(const Path& folder, const Claimant& claimant);
  // That, and whether any file is in the way. It makes the folder if need be.
  static absl::StatusOr<std::unique_ptr<ResultsFolder>> Open(const Path& folder, Claimant claimant);
  ~ResultsFolder();

  // Makes the folder the job's until another overwrites it, so that it can go on there.
  absl::Status Claim();
  // Undoes that, for a job that has left nothing to go on from.
  void Abandon();
  // The same settings on other data are another job. `data` is any digest of it.
  absl::Status CheckData(const std::string& data) const;

  // An empty folder in which to put the results together.
  absl::StatusOr<Path> Stage() const;
  // Puts what is there in place of all that an earlier job left.
  absl::Status PublishStaged(const std::string& data);
  // For a job that has not succeeded. An earlier summary stays with its model.
  absl::Status WriteSummaryAlone(const v1::JobStatus& status);

  const Path& path() const { return folder_; }

 private:
  ResultsFolder(Path folder, Claimant claimant, File lock, bool made);
  absl::Status CheckFiles(const std::vector<Path>& names) const;
  absl::Status Swap(Manifest next);
  void RemoveOthersCheckpoints() const;

  Path folder_;
  Claimant claimant_;
  File lock_;
  bool made_;
  Manifest manifest_;
  std::string earlier_claim_;
};

// Removes what a launch wrote in that folder, but for its lock.
void RemoveLaunchCheckpoints(const Path& folder);
// Removes only its catalog, which must be closed.
void RemoveLaunchCatalog(const Path& folder);

}  // namespace regatta
