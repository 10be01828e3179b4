#include "engine/site/site_ledger.h"

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "storage/database.h"

namespace regatta {
namespace {

constexpr int64_t kLedgerFormat = 1;

// `survivors` is a list such as "0,1,3", and `cost` is that of all the job's rounds.
constexpr std::array kLedgerTables = {
    "CREATE TABLE sums (job TEXT, name TEXT, survivors TEXT NOT NULL, PRIMARY KEY (job, name))"
    " WITHOUT ROWID",
    "CREATE TABLE spent (job TEXT PRIMARY KEY, rounds INTEGER NOT NULL, cost REAL NOT NULL,"
    " last_round TEXT NOT NULL)",
    "CREATE TABLE secret (hex TEXT NOT NULL)",
    "PRAGMA user_version = 1",
};

absl::Status Prepare(Database& db) {
  ASSIGN_OR_RETURN(const int64_t format, db.Integer("PRAGMA user_version"));
  if (format > kLedgerFormat)
    return absl::FailedPreconditionError("a newer Regatta wrote it. Upgrade this one.");
  if (format == kLedgerFormat) return absl::OkStatus();
  for (const char* statement : kLedgerTables) RETURN_IF_ERROR(db.Run(statement));
  return db.Run("INSERT INTO secret VALUES (?)", {absl::BytesToHexString(RandomBytes(kKeyBytes))});
}

absl::Status ReadSurvivors(Database& db, const std::string& job_id, const std::string& sum,
                           Slots& survivors) {
  return db.Run("SELECT survivors FROM sums WHERE job = ? AND name = ?", {job_id, sum},
                [&](const Database::Row& row) {
                  for (const std::string_view text : absl::StrSplit(row.Bytes(0), ',')) {
                    uint32_t slot = 0;
                    if (!absl::SimpleAtoi(text, &slot))
                      return absl::DataLossError("it is damaged.");
                    survivors.insert(slot);
                  }
                  return absl::OkStatus();
                });
}

}  // namespace

absl::Status StoredLedger::Transact(const std::function<absl::Status(Database&)>& body) const {
  const auto attempt = [&]() -> absl::Status {
    RETURN_IF_ERROR(MakePrivateFolders(path_.parent_path()));
    ASSIGN_OR_RETURN(const File lock, File::OpenLocked(path_.string() + ".lock", /*wait=*/true));
    ASSIGN_OR_RETURN(const std::unique_ptr<Database> db,
                     Database::Open(path_, Database::Locks::kNone));
    return db->Transact(/*durable=*/true, [&] {
      RETURN_IF_ERROR(Prepare(*db));
      return body(*db);
    });
  };
  const absl::Status done = attempt();
  if (done.ok()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the site's privacy ledger cannot be used: ", done.message()));
}

absl::StatusOr<Slots> StoredLedger::BoundTo(const std::string& job_id, const std::string& sum) {
  Slots bound;
  RETURN_IF_ERROR(Transact([&](Database& db) { return ReadSurvivors(db, job_id, sum, bound); }));
  return bound;
}

absl::StatusOr<Slots> StoredLedger::Bind(const std::string& job_id, const std::string& sum,
                                         const Slots& survivors) {
  Slots bound;
  RETURN_IF_ERROR(Transact([&](Database& db) {
    RETURN_IF_ERROR(db.Run("INSERT OR IGNORE INTO sums VALUES (?, ?, ?)",
                           {job_id, sum, absl::StrJoin(survivors, ",")}));
    return ReadSurvivors(db, job_id, sum, bound);
  }));
  return bound;
}

absl::StatusOr<SiteLedger::Spending> StoredLedger::SpentOn(const std::string& job_id) {
  Spending spent;
  const auto read = [&](const Database::Row& row) {
    spent.rounds = row.Integer(1);
    spent.last_round = row.Bytes(2);
    return absl::SimpleAtod(row.Bytes(0), &spent.total_cost)
               ? absl::OkStatus()
               : absl::DataLossError("it is damaged.");
  };
  RETURN_IF_ERROR(Transact([&](Database& db) {
    return db.Run(
        "SELECT total, rounds, last_round FROM (SELECT total(cost) AS total FROM spent)"
        " LEFT JOIN spent ON job = ?",
        {job_id}, read);
  }));
  return spent;
}

absl::Status StoredLedger::Spend(const std::string& job_id, const std::string& round, double cost) {
  return Transact([&](Database& db) {
    return db.Run(
        "INSERT INTO spent VALUES (?1, 1, ?2, ?3) ON CONFLICT (job)"
        " DO UPDATE SET rounds = rounds + 1, cost = cost + ?2, last_round = ?3",
        {job_id, absl::StrFormat("%.17g", cost), round});
  });
}

absl::StatusOr<std::string> StoredLedger::Secret() {
  if (!secret_.empty()) return secret_;
  RETURN_IF_ERROR(Transact([&](Database& db) {
    return db.Run("SELECT hex FROM secret", {}, [&](const Database::Row& row) {
      secret_ = row.Bytes(0);
      return absl::OkStatus();
    });
  }));
  return secret_;
}

}  // namespace regatta
