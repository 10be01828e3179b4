#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/sync.h"
#include "regatta/v1/coordinator.pb.h"
#include "storage/database.h"
#include "storage/progress.h"

namespace regatta {

// Jobs, rounds and logs in SQLite. Each method is one transaction. Thread-safe.
class Catalog {
 public:
  struct StoredJob {
    JobRecord record;
    std::optional<Progress> progress;
    // If it is damaged, `record` has only the job's id.
    bool damaged = false;
  };

  // What the catalog has of a round.
  enum class Listing { kNothing, kMetricsOnly, kWithTensors };

  // Opens a catalog, and brings one of an earlier format up to date. FailedPrecondition if a newer
  // Regatta wrote it.
  static absl::StatusOr<std::unique_ptr<Catalog>> Open(
      const Path& path, Database::Locks locks = Database::Locks::kExclusive);

  absl::StatusOr<std::vector<StoredJob>> LoadJobs();
  // The ids of the last 100,000 jobs that were deleted.
  absl::StatusOr<std::vector<std::string>> DeletedJobs();
  // The jobs that were submitted with this request id.
  absl::StatusOr<std::vector<JobRecord>> FindRequest(const std::string& request_id);
  absl::Status InsertJob(const JobRecord& record);
  absl::Status UpdateJob(const JobRecord& record);
  absl::Status DeleteJob(const std::string& job_id);

  // `earlier` are the metrics of rounds before this one that have no tensors.
  absl::Status AddRound(const std::string& job_id, const Progress& progress,
                        const v1::RoundMetrics& metrics,
                        const std::vector<v1::RoundMetrics>& earlier);
  absl::Status AddEvaluation(const std::string& job_id, const Progress& progress);
  // The rounds whose tensors are kept, newest first. It warns of a damaged one, and leaves it out.
  absl::StatusOr<std::vector<Progress>> KeptRounds(const std::string& job_id);
  // As in retention.h. If a job keeps many rounds, they are read from the disk only once.
  absl::StatusOr<std::vector<uint64_t>> ExpiredRounds(const std::string& job_id, uint32_t keep);
  absl::StatusOr<Listing> ListingOf(const std::string& job_id, uint64_t round);
  // Records that the round's tensors are gone, and keeps only its metrics.
  absl::Status ForgetTensors(const std::string& job_id, uint64_t round);
  absl::Status DropRoundsFrom(const std::string& job_id, uint64_t round);
  // The next few hundred rounds in (after, last].
  absl::StatusOr<std::vector<v1::RoundMetrics>> ReadMetrics(const std::string& job_id,
                                                            uint64_t after, uint64_t last);
  // About `count` rounds, evenly spaced, with the last. Evaluated ones are preferred.
  absl::StatusOr<std::vector<v1::RoundMetrics>> SampleMetrics(const std::string& job_id, int count);

  // Numbers and timestamps the entries. A job keeps its last 10,000 events, and as many lines.
  absl::Status AppendLog(const std::string& job_id, std::vector<v1::LogEntry> entries);
  absl::StatusOr<v1::ReadLogResponse> ReadLog(const v1::ReadLogRequest& request);
  // The last `count` events, newest first, without the routine ones of each round.
  absl::StatusOr<std::vector<v1::LogEntry>> LastEvents(const std::string& job_id, int count);
  // The last `count` lines of the trainers' output, newest first.
  absl::StatusOr<std::vector<v1::LogEntry>> LastOutput(const std::string& job_id, int count);

  // It keeps the last 100,000 refusals, and as many other entries, so that the one kind cannot push
  // the other out.
  absl::Status AppendAudit(const v1::AuditEntry& entry);
  absl::StatusOr<v1::ReadAuditResponse> ReadAudit(uint64_t after_sequence);

 private:
  explicit Catalog(std::unique_ptr<Database> database) : database_(std::move(database)) {}
  absl::Status Write(bool durable, const std::function<absl::Status(Database&)>& body);
  absl::Status Read(const char* sql, std::initializer_list<Database::Value> values,
                    const Database::OnRow& on_row);
  // Applies `change` to the job's entry in `outlines_` after a write, whose status it gives back.
  // If the write has failed, or `change` is null, it drops the entry.
  absl::Status Outline(const std::string& job_id, absl::Status written,
                       const std::function<void(std::vector<Progress>&)>& change);

  Mutex mu_;
  // By job: what retention needs of its kept rounds, newest first. They are read when first needed,
  // and dropped whenever the job stops or is rolled back.
  std::map<std::string, std::vector<Progress>> outlines_ ABSL_GUARDED_BY(mu_);
  std::unique_ptr<Database> database_ ABSL_GUARDED_BY(mu_);
};

}  // namespace regatta
