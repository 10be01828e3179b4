#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/tensor_file.h"
#include "storage/catalog.h"

namespace regatta {

// The file round-N.EXTENSION in `folder`.
Path RoundFile(const Path& folder, uint64_t round, std::string_view extension);
// All such files that are there, by round.
std::map<uint64_t, Path> RoundFiles(const Path& folder, std::string_view extension);

// One job's stored rounds: a tensor file for each in a folder, and their rows in a catalog. It has
// no state of its own, so it is cheap to make. One job's changes must come one at a time.
//
// Invariants: a checkpoint's file is synced, renamed and its folder synced before the catalog names
// it, and the catalog forgets a file before it is removed. A file whose round has no row in the
// catalog is never removed or replaced by other tensors.
class CheckpointStore {
 public:
  // What a job can go on from.
  struct Recovery {
    // Newest first, starting with the latest intact round. Empty if there is none.
    std::vector<Progress> kept;
    // The rounds after that one, newest first, each with what is wrong with it.
    std::vector<std::pair<uint64_t, std::string>> lost;
  };
  // DataLoss if the caller cannot go on from the round, though its tensors may be intact.
  using Check = std::function<absl::Status(const Progress&)>;

  CheckpointStore(Catalog& catalog, std::string job_id, Path folder)
      : catalog_(catalog), job_id_(std::move(job_id)), folder_(std::move(folder)) {}

  static constexpr std::string_view kExtension = "safetensors";
  Path PathOf(uint64_t round) const { return RoundFile(folder_, round, kExtension); }
  // The rounds whose tensors are kept, newest first. BestRound picks the best of them.
  absl::StatusOr<std::vector<Progress>> Rounds() const { return catalog_.KeptRounds(job_id_); }
  // A round's tensors, checked through. DataLoss if they are damaged or missing.
  absl::StatusOr<TensorReader> Open(const Progress& round) const;

  // Moves `file` in as the tensors of the round after the latest, and prunes. `earlier` are the
  // lines of metrics between the two. `progress` has the file's digest. It is given back with the
  // file's size, and with the time of the checkpoint if it is one.
  absl::StatusOr<Progress> Add(const Path& file, Progress progress, const v1::RoundMetrics& line,
                               const std::vector<v1::RoundMetrics>& earlier, uint32_t keep) const;
  // Replaces the latest round's progress with one that has its evaluation, and prunes.
  absl::Status AddEvaluation(const Progress& progress, uint32_t keep) const;
  // Makes a round's file survive a power cut, as a checkpoint's does from the start.
  absl::Status MakeDurable(const Progress& round) const;

  // Finds the latest intact round, and changes nothing.
  absl::StatusOr<Recovery> FindIntact(const Check& check) const;
  // Drops the rows after the latest intact round, with their metrics. Their files stay.
  absl::Status RollBack(const Recovery& recovery) const;

  // Removes the tensors of ExpiredRounds. A failure loses nothing, and the next call tries again.
  void Prune(uint32_t keep) const;
  // Like Prune, and it also removes the files that the catalog forgot just before a kill.
  void FinishPruning(uint32_t keep) const;

 private:
  absl::Status SetAsideUnlisted(const Progress& progress,
                                const std::vector<v1::RoundMetrics>& earlier) const;

  Catalog& catalog_;
  std::string job_id_;
  Path folder_;
};

}  // namespace regatta
