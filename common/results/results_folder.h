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
// Within kCheckpointsFolder: a launch's catalog, and the files that the launch is still writing.
inline constexpr const char* kLaunchCatalog = "launch.db";
inline constexpr const char* kLaunchTensorScratch = "next.part";
inline constexpr const char* kLaunchRecordScratch = "record.part";
// An empty file there, for batch scripts: the latest launch has stopped, and the next will go on.
inline constexpr const char* kLaunchPaused = "paused";
// How the key of every launch begins.
inline constexpr std::string_view kLaunchKeyPrefix = "launch:";

// A job that wants a results folder.
struct Claimant {
  // The job's key, as Manifest describes it.
  std::string key;
  v1::JobSpec job;
  // The files and folders that it reads.
  std::vector<Path> inputs = {};
  bool overwrite = false;
  // For a launch: whether it can go on from the checkpoints in the given folder. A launch with
  // another key may have written them, such as a shorter one. This launch then takes over that
  // one's results folder.
  std::function<bool(const Path& checkpoints)> continues = nullptr;
};

// What a job reads: the job file, the files that are uploaded from beside it, and the job's paths
// in `data_dir`.
std::vector<Path> InputsOf(const v1::JobSpec& job, const Path& job_file, const Path& data_dir);

// The one way in which results reach the disk. While it lives, no other process can use the folder.
//
// Invariants: it replaces or removes only files that Regatta wrote, as they were written, and none
// of the job's inputs. summary.json is there only beside all the files that it describes.
// Every refusal is InvalidArgument, and changes nothing.
class ResultsFolder {
 public:
  // Chooses among runs/NAME, runs/NAME-2 and so on: the folder that is this job's, or else the
  // first free one. With `unfinished`, a folder that has the job's results already is chosen only
  // under `overwrite`.
  static Path Default(const Claimant& claimant, bool unfinished);
  // The folders in runs/ whose checkpoints a launch could go on from.
  static std::vector<Path> ContinuedBy(const Claimant& claimant);
  // Whether the folder is free, is this job's, or may be overwritten.
  static absl::Status CheckOwner(const Path& folder, const Claimant& claimant);
  // Locks the folder, and makes it if need be. It calls CheckOwner, and also checks that no file is
  // in the way of the results.
  static absl::StatusOr<std::unique_ptr<ResultsFolder>> Open(const Path& folder, Claimant claimant);
  ~ResultsFolder();

  // Makes the folder the job's until another job overwrites it, so that the job can go on there
  // later.
  absl::Status Claim();
  // Undoes Claim, for a job that has left nothing to go on from.
  void Abandon();
  // Refuses to replace this job's results on other data, since the same settings on other data are
  // another job. `data` is any digest of the data.
  absl::Status CheckData(const std::string& data) const;

  // An empty folder in which to put the results together.
  absl::StatusOr<Path> Stage() const;
  // Puts the staged files in place of all that an earlier job left.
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
// Removes only the launch's catalog, which must be closed.
void RemoveLaunchCatalog(const Path& folder);

}  // namespace regatta
