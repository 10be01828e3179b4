#include "coordinator/service/audit.h"

#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr uint64_t kMostWaitingRefusals = 1000;
constexpr size_t kMaxAuditNameBytes = 200;
constexpr size_t kMaxAuditDetailBytes = 500;

v1::AuditEntry AuditEntryOf(std::string_view actor, std::string_view action,
                            std::string_view subject, std::string_view detail) {
  v1::AuditEntry entry;
  *entry.mutable_time() = ToProto(absl::Now());
  entry.set_actor(Printable(actor, kMaxAuditNameBytes));
  entry.set_action(Printable(action, kMaxAuditNameBytes));
  entry.set_subject(Printable(subject, kMaxAuditNameBytes));
  entry.set_detail(Printable(detail, kMaxAuditDetailBytes));
  return entry;
}

}  // namespace

void Audit::Store(const v1::AuditEntry& entry) {
  const absl::Status stored = catalog_.AppendAudit(entry);
  if (stored.ok() || entry.refused()) return;
  LogWarning("the audit lacks that ", Quoted(entry.actor()), " ", entry.action(), " ",
             entry.subject(), ": ", stored.message());
}

void Audit::Record(std::string_view actor, std::string_view action, std::string_view subject,
                   std::string_view detail) {
  Store(AuditEntryOf(actor, action, subject, detail));
}

void Audit::RecordRefusal(std::string_view actor, std::string_view method, std::string_view subject,
                          std::string_view why) {
  if (waiting_ >= kMostWaitingRefusals) {
    ++uncounted_;
    return;
  }
  ++waiting_;
  queue_.Post("", [this, entry = AuditEntryOf(actor, method.substr(method.rfind('/') + 1), subject,
                                              why)]() mutable {
    entry.set_refused(true);
    entry.set_further_refusals(uncounted_.exchange(0));
    Store(entry);
    --waiting_;
  });
}

}  // namespace regatta
