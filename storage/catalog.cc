#include "storage/catalog.h"

#include <cmath>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "common/job/traits.h"
#include "storage/retention.h"

namespace regatta {
namespace {

using Row = Database::Row;

// The format of the whole state folder. Raise it whenever the tensor files' version rises too, or
// an older coordinator would take newer checkpoints for damaged ones.
constexpr int64_t kFormatVersion = 3;
constexpr int64_t kKeptDeletions = 100000;
constexpr int64_t kKeptAuditEntries = 100000;
constexpr size_t kRoundsWorthOutlining = 6;
constexpr int64_t kKeptLogEntries = 10000;

// Blobs are the messages of store.proto and status.proto. A round's `progress` is NULL once its
// tensors are gone. A log entry's `position` counts the job's events, or its output lines.
constexpr std::array kFormat1 = {
    "CREATE TABLE jobs (id TEXT PRIMARY KEY, request_id TEXT UNIQUE, record BLOB NOT NULL)",
    "CREATE TABLE rounds (job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,"
    " round INTEGER NOT NULL, metrics BLOB NOT NULL, progress BLOB, PRIMARY KEY (job, round))",
    "CREATE INDEX kept_rounds ON rounds (job, round) WHERE progress IS NOT NULL",
    "CREATE TABLE log (job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,"
    " sequence INTEGER NOT NULL, output INTEGER NOT NULL, position INTEGER NOT NULL,"
    " worker TEXT NOT NULL, entry BLOB NOT NULL, PRIMARY KEY (job, sequence)) WITHOUT ROWID",
    "CREATE INDEX log_positions ON log (job, output, position)",
    "PRAGMA user_version = 1",
};

// Every blob gets a checksum, and a job's record a second copy. A request's id is no longer unique,
// since it counts for one user and one job's content.
constexpr std::array kFormat2 = {
    "ALTER TABLE jobs ADD COLUMN spare BLOB",
    "ALTER TABLE jobs ADD COLUMN request TEXT",
    "UPDATE jobs SET record = seal(record), spare = seal(record), request = request_id,"
    " request_id = NULL",
    "CREATE INDEX requests ON jobs (request)",
    "UPDATE rounds SET metrics = seal(metrics), progress = seal(progress)",
    "UPDATE log SET entry = seal(entry)",
    "CREATE TABLE deleted (number INTEGER PRIMARY KEY, id TEXT NOT NULL)",
    "PRAGMA user_version = 2",
};

// The rounds that have an evaluation can be found without reading them all. The audit belongs to no
// job, and an entry's `position` counts the refusals, or the others.
constexpr std::array kFormat3 = {
    "ALTER TABLE rounds ADD COLUMN evaluated INTEGER",
    "CREATE INDEX evaluated_rounds ON rounds (job, round) WHERE evaluated",
    "CREATE TABLE audit (sequence INTEGER PRIMARY KEY, refused INTEGER NOT NULL,"
    " position INTEGER NOT NULL, entry BLOB NOT NULL)",
    "CREATE INDEX audit_positions ON audit (refused, position)",
    "PRAGMA user_version = 3",
};

// From the columns id, record and spare.
absl::Status ReadRecord(const Row& row, JobRecord& record) {
  if (row.Read(1, record).ok()) return absl::OkStatus();
  absl::Status spare = row.Read(2, record);
  if (spare.ok()) LogWarning("job ", row.Bytes(0), ": its record is damaged, so its copy is used");
  return spare;
}

// From the columns metrics and round. A damaged line still stands for its round.
absl::Status ReadLine(const Row& row, std::vector<v1::RoundMetrics>& lines) {
  if (row.Read(0, lines.emplace_back()).ok()) return absl::OkStatus();
  lines.back().set_round(row.Integer(1));
  lines.back().set_train_loss(NAN);
  return absl::OkStatus();
}

// From the columns entry and sequence.
void ReadEntry(const Row& row, v1::LogEntry& entry) {
  if (row.Read(0, entry).ok()) return;
  entry.set_sequence(row.Integer(1));
  entry.set_kind("damaged");
  entry.set_text("this entry cannot be read");
}

Progress OutlineOf(const Progress& round) {
  Progress outline;
  outline.set_round(round.round());
  outline.set_checkpoint_round(round.checkpoint_round());
  outline.set_unscheduled(round.unscheduled());
  if (round.eval().round() != round.round()) return outline;
  *outline.mutable_eval() = round.eval();
  outline.mutable_eval()->clear_clients();
  return outline;
}

int64_t Signed(uint64_t value) {
  return static_cast<int64_t>(std::min<uint64_t>(value, std::numeric_limits<int64_t>::max()));
}

absl::Status AppendEntry(Database& db, const std::string& job_id, v1::LogEntry& entry) {
  const int64_t output = entry.kind() == kOutputKind ? 1 : 0;
  ASSIGN_OR_RETURN(const int64_t sequence,
                   db.Integer("SELECT max(sequence) FROM log WHERE job = ?", {job_id}));
  ASSIGN_OR_RETURN(
      const int64_t position,
      db.Integer("SELECT max(position) FROM log WHERE job = ? AND output = ?", {job_id, output}));
  entry.set_sequence(sequence + 1);
  *entry.mutable_time() = ToProto(absl::Now());
  RETURN_IF_ERROR(db.Run("INSERT INTO log VALUES (?, ?, ?, ?, ?, ?)",
                         {job_id, sequence + 1, output, position + 1, entry.worker(), &entry}));
  return db.Run("DELETE FROM log WHERE job = ? AND output = ? AND position <= ?",
                {job_id, output, position + 1 - kKeptLogEntries});
}

}  // namespace

absl::StatusOr<std::unique_ptr<Catalog>> Catalog::Open(const Path& path, Database::Locks locks) {
  ASSIGN_OR_RETURN(std::unique_ptr<Database> db, Database::Open(path, locks));
  ASSIGN_OR_RETURN(const int64_t version, db->Integer("PRAGMA user_version"));
  if (version > kFormatVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat(path.string(), " has format ", version, ", and this coordinator reads up to ",
                     kFormatVersion, ". Upgrade it, or use another --state-dir."));
  }
  if (version < kFormatVersion) {
    RETURN_IF_ERROR(db->Transact(true, [&] {
      const std::vector<std::span<const char* const>> formats = {kFormat1, kFormat2, kFormat3};
      for (const auto statements : std::span(formats).subspan(std::max<int64_t>(version, 0))) {
        for (const char* statement : statements) RETURN_IF_ERROR(db->Run(statement));
      }
      return absl::OkStatus();
    }));
  }
  return std::unique_ptr<Catalog>(new Catalog(std::move(db)));
}

absl::Status Catalog::Write(bool durable, const std::function<absl::Status(Database&)>& body) {
  const Lock lock(mu_);
  Database& db = *database_;
  return db.Transact(durable, [&] { return body(db); });
}

absl::Status Catalog::Read(const char* sql, std::initializer_list<Database::Value> values,
                           const Database::OnRow& on_row) {
  const Lock lock(mu_);
  return database_->Run(sql, values, on_row);
}

absl::Status Catalog::Outline(const std::string& job_id, absl::Status written,
                              const std::function<void(std::vector<Progress>&)>& change) {
  const Lock lock(mu_);
  if (!written.ok() || change == nullptr) outlines_.erase(job_id);
  if (const auto found = outlines_.find(job_id); found != outlines_.end()) change(found->second);
  return written;
}

absl::StatusOr<std::vector<uint64_t>> Catalog::ExpiredRounds(const std::string& job_id,
                                                             uint32_t keep) {
  {
    const Lock lock(mu_);
    if (const auto found = outlines_.find(job_id); found != outlines_.end())
      return regatta::ExpiredRounds(found->second, keep);
  }
  ASSIGN_OR_RETURN(std::vector<Progress> rounds, KeptRounds(job_id));
  for (Progress& round : rounds) round = OutlineOf(round);
  std::vector<uint64_t> expired = regatta::ExpiredRounds(rounds, keep);
  if (rounds.size() < kRoundsWorthOutlining) return expired;
  const Lock lock(mu_);
  outlines_[job_id] = std::move(rounds);
  return expired;
}

absl::StatusOr<std::vector<Catalog::StoredJob>> Catalog::LoadJobs() {
  std::vector<StoredJob> jobs;
  RETURN_IF_ERROR(Read("SELECT id, record, spare FROM jobs", {}, [&](const Row& row) {
    StoredJob& job = jobs.emplace_back();
    job.damaged = !ReadRecord(row, job.record).ok();
    if (job.damaged) job.record.set_id(row.Bytes(0));
    return absl::OkStatus();
  }));
  for (StoredJob& job : jobs) {
    // A job that runs meets this error again, and fails with it.
    const std::vector<Progress> rounds =
        KeptRounds(job.record.id()).value_or(std::vector<Progress>());
    if (!rounds.empty()) job.progress = rounds.front();
  }
  return jobs;
}

absl::StatusOr<std::vector<std::string>> Catalog::DeletedJobs() {
  std::vector<std::string> ids;
  RETURN_IF_ERROR(Read("SELECT id FROM deleted", {}, [&](const Row& row) {
    ids.emplace_back(row.Bytes(0));
    return absl::OkStatus();
  }));
  return ids;
}

absl::StatusOr<std::vector<JobRecord>> Catalog::FindRequest(const std::string& request_id) {
  std::vector<JobRecord> records;
  RETURN_IF_ERROR(Read("SELECT id, record, spare FROM jobs WHERE request = ?", {request_id},
                       [&](const Row& row) {
                         if (!ReadRecord(row, records.emplace_back()).ok()) records.pop_back();
                         return absl::OkStatus();
                       }));
  return records;
}

absl::Status Catalog::InsertJob(const JobRecord& record) {
  return Write(true, [&](Database& db) {
    return db.Run(
        "INSERT INTO jobs (id, request, record, spare) VALUES (?1, nullif(?2, ''), ?3, ?3)",
        {record.id(), record.request_id(), &record});
  });
}

absl::Status Catalog::UpdateJob(const JobRecord& record) {
  if (record.state() != v1::JOB_STATE_RUNNING)
    Outline(record.id(), absl::OkStatus(), nullptr).IgnoreError();
  return Write(true, [&](Database& db) {
    return db.Run("UPDATE jobs SET record = ?1, spare = ?1 WHERE id = ?2", {&record, record.id()});
  });
}

absl::Status Catalog::DeleteJob(const std::string& job_id) {
  const absl::Status written = Write(true, [&](Database& db) {
    RETURN_IF_ERROR(db.Run("DELETE FROM jobs WHERE id = ?", {job_id}));
    RETURN_IF_ERROR(db.Run("INSERT INTO deleted (id) VALUES (?)", {job_id}));
    return db.Run("DELETE FROM deleted WHERE number <= last_insert_rowid() - ?", {kKeptDeletions});
  });
  return Outline(job_id, written, nullptr);
}

absl::Status Catalog::AddRound(const std::string& job_id, const Progress& progress,
                               const v1::RoundMetrics& metrics,
                               const std::vector<v1::RoundMetrics>& earlier) {
  const absl::Status written = Write(IsCheckpoint(progress), [&](Database& db) {
    for (const v1::RoundMetrics& line : earlier) {
      RETURN_IF_ERROR(db.Run("INSERT INTO rounds VALUES (?, ?, ?, NULL, ?)",
                             {job_id, Signed(line.round()), &line, int64_t{line.has_eval()}}));
    }
    return db.Run(
        "INSERT INTO rounds VALUES (?, ?, ?, ?, ?)",
        {job_id, Signed(progress.round()), &metrics, &progress, int64_t{metrics.has_eval()}});
  });
  return Outline(job_id, written, [&](std::vector<Progress>& rounds) {
    rounds.insert(
        std::ranges::lower_bound(rounds, progress.round(), std::greater(), &Progress::round),
        OutlineOf(progress));
  });
}

absl::Status Catalog::AddEvaluation(const std::string& job_id, const Progress& progress) {
  const bool best = progress.best_eval().round() == progress.round();
  const absl::Status written = Write(IsCheckpoint(progress) || best, [&](Database& db) {
    const int64_t round = Signed(progress.round());
    std::vector<v1::RoundMetrics> lines;
    RETURN_IF_ERROR(db.Run("SELECT metrics, round FROM rounds WHERE job = ? AND round = ?",
                           {job_id, round}, [&](const Row& row) { return ReadLine(row, lines); }));
    v1::RoundMetrics metrics = lines.empty() ? v1::RoundMetrics() : lines[0];
    if (progress.eval().round() == progress.round()) *metrics.mutable_eval() = progress.eval();
    return db.Run(
        "UPDATE rounds SET metrics = ?, progress = ?, evaluated = ? WHERE job = ? AND round = ?",
        {&metrics, &progress, int64_t{metrics.has_eval()}, job_id, round});
  });
  return Outline(job_id, written, [&](std::vector<Progress>& rounds) {
    const auto own = std::ranges::find(rounds, progress.round(), &Progress::round);
    if (own != rounds.end()) *own = OutlineOf(progress);
  });
}

absl::StatusOr<std::vector<Progress>> Catalog::KeptRounds(const std::string& job_id) {
  std::vector<Progress> rounds;
  RETURN_IF_ERROR(
      Read("SELECT progress, round FROM rounds INDEXED BY kept_rounds WHERE job = ? AND progress "
           "IS NOT NULL"
           " ORDER BY round DESC",
           {job_id}, [&](const Row& row) {
             if (row.Read(0, rounds.emplace_back()).ok()) return absl::OkStatus();
             rounds.pop_back();
             LogWarning("job ", job_id, ": the record of round ", row.Integer(1),
                        " is damaged. Its file is left alone.");
             return absl::OkStatus();
           }));
  return rounds;
}

absl::StatusOr<Catalog::Listing> Catalog::ListingOf(const std::string& job_id, uint64_t round) {
  Listing listing = Listing::kNothing;
  RETURN_IF_ERROR(Read("SELECT progress IS NULL FROM rounds WHERE job = ? AND round = ?",
                       {job_id, Signed(round)}, [&](const Row& row) {
                         listing =
                             row.Integer(0) != 0 ? Listing::kMetricsOnly : Listing::kWithTensors;
                         return absl::OkStatus();
                       }));
  return listing;
}

absl::Status Catalog::ForgetTensors(const std::string& job_id, uint64_t round) {
  const absl::Status written = Write(false, [&](Database& db) {
    return db.Run("UPDATE rounds SET progress = NULL WHERE job = ? AND round = ?",
                  {job_id, Signed(round)});
  });
  return Outline(job_id, written, [&](std::vector<Progress>& rounds) {
    std::erase_if(rounds, [&](const Progress& kept) { return kept.round() == round; });
  });
}

absl::Status Catalog::DropRoundsFrom(const std::string& job_id, uint64_t round) {
  const absl::Status written = Write(true, [&](Database& db) {
    return db.Run("DELETE FROM rounds WHERE job = ? AND round >= ?", {job_id, Signed(round)});
  });
  return Outline(job_id, written, nullptr);
}

absl::StatusOr<std::vector<v1::RoundMetrics>> Catalog::ReadMetrics(const std::string& job_id,
                                                                   uint64_t after, uint64_t last) {
  std::vector<v1::RoundMetrics> rounds;
  RETURN_IF_ERROR(
      Read("SELECT metrics, round FROM rounds WHERE job = ? AND round > ? AND round <= ?"
           " ORDER BY round LIMIT 200",
           {job_id, Signed(after), Signed(last)},
           [&](const Row& row) { return ReadLine(row, rounds); }));
  return rounds;
}

absl::StatusOr<std::vector<v1::RoundMetrics>> Catalog::SampleMetrics(const std::string& job_id,
                                                                     int count) {
  std::vector<v1::RoundMetrics> rounds;
  // Each mark is one search of the index, so the cost does not grow with the job.
  RETURN_IF_ERROR(
      Read("WITH RECURSIVE ends(last) AS (SELECT max(round) FROM rounds WHERE job = ?1),"
           " marks(mark) AS (SELECT last FROM ends UNION ALL"
           " SELECT mark - (last / ?2 + 1) FROM marks, ends WHERE mark > 0)"
           " SELECT metrics, round FROM rounds WHERE job = ?1 AND round > 0 AND round IN"
           " (SELECT coalesce((SELECT min(round) FROM rounds INDEXED BY evaluated_rounds"
           " WHERE job = ?1 AND evaluated AND round >= mark AND round <= mark + last / ?2),"
           " (SELECT min(round) FROM rounds WHERE job = ?1 AND round >= mark)) FROM marks, ends)"
           " ORDER BY round",
           {job_id, int64_t{count}}, [&](const Row& row) { return ReadLine(row, rounds); }));
  return rounds;
}

absl::Status Catalog::AppendLog(const std::string& job_id, std::vector<v1::LogEntry> entries) {
  return Write(false, [&](Database& db) {
    for (v1::LogEntry& entry : entries) RETURN_IF_ERROR(AppendEntry(db, job_id, entry));
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<v1::LogEntry>> Catalog::LastEvents(const std::string& job_id,
                                                              int count) {
  std::vector<v1::LogEntry> events;
  RETURN_IF_ERROR(
      Read("SELECT entry, sequence FROM log INDEXED BY log_positions WHERE job = ? AND output = 0 "
           "ORDER BY "
           "position DESC",
           {job_id}, [&](const Row& row) {
             if (std::ssize(events) == count) return absl::OkStatus();
             ReadEntry(row, events.emplace_back());
             const std::string& kind = events.back().kind();
             if (kind == "committed" || kind == "evaluated" || kind == "checkpointed")
               events.pop_back();
             return absl::OkStatus();
           }));
  return events;
}

absl::StatusOr<std::vector<v1::LogEntry>> Catalog::LastOutput(const std::string& job_id,
                                                              int count) {
  std::vector<v1::LogEntry> lines;
  RETURN_IF_ERROR(
      Read("SELECT entry, sequence FROM log INDEXED BY log_positions"
           " WHERE job = ? AND output = 1 ORDER BY position DESC LIMIT ?",
           {job_id, int64_t{count}}, [&](const Row& row) {
             ReadEntry(row, lines.emplace_back());
             return absl::OkStatus();
           }));
  return lines;
}

absl::Status Catalog::AppendAudit(const v1::AuditEntry& entry) {
  const int64_t refused = entry.refused() ? 1 : 0;
  return Write(!entry.refused(), [&](Database& db) {
    ASSIGN_OR_RETURN(const int64_t position,
                     db.Integer("SELECT max(position) FROM audit WHERE refused = ?", {refused}));
    RETURN_IF_ERROR(
        db.Run("INSERT INTO audit VALUES (NULL, ?, ?, ?)", {refused, position + 1, &entry}));
    return db.Run("DELETE FROM audit WHERE refused = ? AND position <= ?",
                  {refused, position + 1 - kKeptAuditEntries});
  });
}

absl::StatusOr<v1::ReadAuditResponse> Catalog::ReadAudit(uint64_t after_sequence) {
  v1::ReadAuditResponse response;
  RETURN_IF_ERROR(
      Read("SELECT entry, sequence FROM audit WHERE sequence > ? ORDER BY sequence LIMIT 500",
           {Signed(after_sequence)}, [&](const Row& row) {
             v1::AuditEntry& entry = *response.add_entries();
             if (!row.Read(0, entry).ok()) entry.set_detail("this entry cannot be read");
             entry.set_sequence(row.Integer(1));
             return absl::OkStatus();
           }));
  return response;
}

absl::StatusOr<v1::ReadLogResponse> Catalog::ReadLog(const v1::ReadLogRequest& request) {
  v1::ReadLogResponse response;
  RETURN_IF_ERROR(
      Read("SELECT entry, sequence FROM log WHERE job = ?1 AND sequence > ?2 AND output <= ?3"
           " AND (?4 = '' OR worker = ?4) ORDER BY sequence LIMIT 500",
           {request.job_id(), Signed(request.after_sequence()),
            int64_t{request.events_only() ? 0 : 1}, request.worker()},
           [&](const Row& row) {
             ReadEntry(row, *response.add_entries());
             return absl::OkStatus();
           }));
  return response;
}

}  // namespace regatta
