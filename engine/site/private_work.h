#pragma once

#include <optional>
#include <vector>

#include "common/privacy/masks.h"
#include "common/privacy/summands.h"
#include "engine/site/site_changes.h"
#include "engine/site/site_ledger.h"

namespace regatta {

// Stands between a private job's tasks and the coordinator: it takes what a task has worked out,
// and gives what may leave the site. Its only I/O is its ledger's, so the simulation runs it too.
//
// Invariants:
// - It holds at most one sum's values and secrets, and only in memory.
// - A round is in the ledger before its changes leave, and a sum's survivors before any share does.
class PrivateWork {
 public:
  struct Outgoing {
    v1::TaskResult result;
    // The values of the tensor "changes", if that is to be sent.
    std::optional<std::vector<uint32_t>> changes = {};
  };

  explicit PrivateWork(SiteLedger& ledger) : ledger_(ledger) {}

  // What the site would have spent after the assignment's Train task.
  absl::StatusOr<SiteLedger::Spending> SpendingAfter(const v1::Assignment& assignment);

  // For any task but a SumStep. A Train task has `changes`.
  absl::StatusOr<Outgoing> Conceal(const v1::Assignment& assignment, const v1::TaskResult& result,
                                   std::optional<SiteChanges> changes);
  absl::StatusOr<Outgoing> TakeStep(const v1::Assignment& assignment);

  // A site's fingerprint as the coordinator gets to see it. It shows when the data changes, and
  // nothing else.
  absl::StatusOr<uint32_t> Disguise(const std::string& job_id, uint32_t fingerprint);

 private:
  // The sum that the site is in.
  struct Sum {
    std::string name;
    // The name of the sum's round in the ledger.
    std::string round;
    Summands figures;
    std::optional<SiteChanges> changes;
    // True while the sum of `weights` is being opened, which comes before the sum of the changes.
    bool of_weights = false;
    std::vector<long double> weights = {};
    std::optional<SiteSecrets> secrets = {};
  };

  absl::StatusOr<Outgoing> ConcealUpdate(const v1::Assignment& assignment,
                                         const v1::TaskResult& result, SiteChanges changes);
  absl::StatusOr<Outgoing> ConcealData(const v1::Assignment& assignment,
                                       const v1::DataSummary& own);
  absl::Status Open(const v1::Assignment& assignment, Sum sum, v1::TaskResult& result);
  // Makes new secrets for the sum in hand.
  static void Offer(const v1::Assignment& assignment, Sum& sum, v1::SumAnswer& answer);
  // These three give false if the step does not fit the sum.
  static bool Share(const v1::Assignment& assignment, SiteSecrets& secrets, Outgoing& outgoing);
  absl::StatusOr<bool> Send(const v1::Assignment& assignment, Sum& sum, SiteSecrets& secrets,
                            Outgoing& outgoing);
  absl::StatusOr<bool> Reveal(const v1::Assignment& assignment, Sum& sum, SiteSecrets& secrets,
                              Outgoing& outgoing);
  absl::Status Charge(const v1::Assignment& assignment, const std::string& round,
                      v1::TaskResult& result);

  SiteLedger& ledger_;
  std::optional<Sum> sum_;
};

}  // namespace regatta
