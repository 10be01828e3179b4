#pragma once

#include <atomic>
#include <string_view>

#include "coordinator/service/keyed_queue.h"
#include "storage/catalog.h"

namespace regatta {

// The record of who did what, and of each call that was refused. Thread-safe.
class Audit {
 public:
  explicit Audit(Catalog& catalog) : catalog_(catalog) {}

  // The entry is stored when this returns. If the disk is full, the entry goes to the log instead
  // and the action goes ahead, since downloading and deleting jobs is how users free the disk.
  void Record(std::string_view actor, std::string_view action, std::string_view subject,
              std::string_view detail = "");
  // Anyone can cause a refusal, so it is stored in the background. If too many are already waiting,
  // it is only counted.
  void RecordRefusal(std::string_view actor, std::string_view method, std::string_view subject,
                     std::string_view why);

 private:
  void Store(const v1::AuditEntry& entry);

  Catalog& catalog_;
  std::atomic<uint64_t> waiting_ = 0;
  std::atomic<uint64_t> uncounted_ = 0;
  KeyedQueue queue_{1};
};

}  // namespace regatta
