#include "storage/database.h"

#include <sqlite3.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/tensor/dtype.h"

namespace regatta {
namespace {

constexpr size_t kCrcBytes = sizeof(uint32_t);

std::string Sealed(std::string_view bytes) {
  const uint32_t crc = Crc32(bytes);
  return absl::StrCat(bytes, std::string_view(reinterpret_cast<const char*>(&crc), kCrcBytes));
}

void SealInSql(sqlite3_context* call, int /*count*/, sqlite3_value** values) {
  if (sqlite3_value_type(*values) == SQLITE_NULL) return;
  const auto* start = static_cast<const char*>(sqlite3_value_blob(*values));
  const std::string bytes = Sealed({start, static_cast<size_t>(sqlite3_value_bytes(*values))});
  sqlite3_result_blob64(call, bytes.data(), bytes.size(), SQLITE_TRANSIENT);
}

int Bind(sqlite3_stmt* statement, int index, const Database::Value& value) {
  if (const auto* number = std::get_if<int64_t>(&value)) {
    return sqlite3_bind_int64(statement, index, *number);
  }
  if (const auto* text = std::get_if<std::string_view>(&value)) {
    // A null pointer would bind NULL.
    return sqlite3_bind_text64(statement, index, text->empty() ? "" : text->data(), text->size(),
                               SQLITE_STATIC, SQLITE_UTF8);
  }
  const std::string bytes = Sealed(std::get<2>(value)->SerializeAsString());
  return sqlite3_bind_blob64(statement, index, bytes.data(), bytes.size(), SQLITE_TRANSIENT);
}

}  // namespace

int64_t Database::Row::Integer(int column) const {
  return sqlite3_column_int64(statement_, column);
}

std::string_view Database::Row::Bytes(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return {bytes, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

absl::Status Database::Row::Read(int column, google::protobuf::MessageLite& message) const {
  const std::string_view sealed = Bytes(column);
  const std::string_view bytes = sealed.substr(0, sealed.size() - kCrcBytes);
  if (Sealed(bytes) == sealed && message.ParseFromString(bytes)) return absl::OkStatus();
  message.Clear();
  return absl::DataLossError(absl::StrCat("the database holds a damaged ", message.GetTypeName()));
}

absl::StatusOr<std::unique_ptr<Database>> Database::Open(const Path& path, Locks locks) {
  std::unique_ptr<Database> database(new Database(path));
  const int code = sqlite3_open_v2(path.c_str(), &database->connection_,
                                   SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE,
                                   locks == Locks::kNone ? "unix-none" : nullptr);
  if (code != SQLITE_OK) return database->Error(code);
  sqlite3_create_function(database->connection_, "seal", 1, SQLITE_UTF8, nullptr, SealInSql,
                          nullptr, nullptr);
  // Exclusive locking keeps the log's index in memory, rather than in a mapped file. Without
  // vacuuming, or with a long log, deleting jobs would give no space back.
  for (const char* pragma : {"PRAGMA locking_mode = EXCLUSIVE", "PRAGMA auto_vacuum = FULL",
                             "PRAGMA journal_mode = WAL", "PRAGMA wal_autocheckpoint = 200",
                             "PRAGMA journal_size_limit = 1048576", "PRAGMA foreign_keys = ON"}) {
    RETURN_IF_ERROR(database->Run(pragma));
  }
  return database;
}

Database::~Database() { sqlite3_close(connection_); }

absl::Status Database::Error(int code) const {
  const std::string message = absl::StrCat(path_.string(), ": ", sqlite3_errmsg(connection_));
  const int cause =
      code == SQLITE_IOERR || code == SQLITE_CANTOPEN ? sqlite3_system_errno(connection_) : 0;
  if (code == SQLITE_FULL || cause == ENOSPC || cause == EDQUOT) {
    return absl::ResourceExhaustedError(message);
  }
  if (code == SQLITE_NOMEM || cause == EMFILE || cause == ENFILE)
    return absl::UnavailableError(message);
  return absl::InternalError(message);
}

absl::Status Database::Run(const char* sql, std::initializer_list<Value> values,
                           const OnRow& on_row) {
  sqlite3_stmt* statement = nullptr;
  int code = sqlite3_prepare_v2(connection_, sql, -1, &statement, nullptr);
  const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> owner(statement, sqlite3_finalize);
  for (int index = 0; const Value& value : values) {
    if (code == SQLITE_OK) code = Bind(statement, ++index, value);
  }
  if (code != SQLITE_OK) return Error(code);
  while ((code = sqlite3_step(statement)) == SQLITE_ROW) {
    if (on_row) RETURN_IF_ERROR(on_row(Row(statement)));
  }
  return code == SQLITE_DONE ? absl::OkStatus() : Error(code);
}

absl::StatusOr<int64_t> Database::Integer(const char* sql, std::initializer_list<Value> values) {
  int64_t result = 0;
  RETURN_IF_ERROR(Run(sql, values, [&](const Row& row) {
    result = row.Integer(0);
    return absl::OkStatus();
  }));
  return result;
}

absl::Status Database::Transact(bool durable, const std::function<absl::Status()>& body) {
  RETURN_IF_ERROR(Run(durable ? "PRAGMA synchronous = FULL" : "PRAGMA synchronous = NORMAL"));
  RETURN_IF_ERROR(Run("BEGIN IMMEDIATE"));
  absl::Status status = body();
  if (status.ok()) status = Run("COMMIT");
  // After some errors SQLite has rolled back already.
  if (!status.ok()) Run("ROLLBACK").IgnoreError();
  return status;
}

}  // namespace regatta
