#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "google/protobuf/message_lite.h"

struct sqlite3;
struct sqlite3_stmt;

namespace regatta {

// One SQLite connection. Values reach it only as bound parameters. A full disk is
// ResourceExhausted. Not thread-safe.
class Database {
 public:
  // A message is stored serialised, and followed by its CRC-32. The SQL function seal(blob) adds
  // that too.
  using Value = std::variant<int64_t, std::string_view, const google::protobuf::MessageLite*>;

  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t Integer(int column) const;
    std::string_view Bytes(int column) const;
    // DataLoss if it fails its checksum, or does not parse.
    absl::Status Read(int column, google::protobuf::MessageLite& message) const;

   private:
    sqlite3_stmt* statement_;
  };

  using OnRow = std::function<absl::Status(const Row&)>;

  enum class Locks {
    kExclusive,
    // For a file system that may have none. The caller keeps every other process out.
    kNone,
  };

  static absl::StatusOr<std::unique_ptr<Database>> Open(const Path& path, Locks locks);
  Database(const Database&) = delete;
  Database& operator=(const Database&) = delete;
  ~Database();

  // Runs one statement.
  absl::Status Run(const char* sql, std::initializer_list<Value> values = {},
                   const OnRow& on_row = nullptr);
  // The first column of the last row; zero if there is none.
  absl::StatusOr<int64_t> Integer(const char* sql, std::initializer_list<Value> values = {});
  // Applies all of `body` or nothing. Every transaction survives the end of the process, and a
  // `durable` one survives a power cut too.
  absl::Status Transact(bool durable, const std::function<absl::Status()>& body);

 private:
  explicit Database(Path path) : path_(std::move(path)) {}
  absl::Status Error(int code) const;

  Path path_;
  sqlite3* connection_ = nullptr;
};

}  // namespace regatta
