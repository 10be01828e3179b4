#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/privacy/masks.h"

namespace regatta {

class Database;

// What a site must not forget of its private jobs, whatever becomes of them or of the coordinator.
//
// Invariant: a call that succeeds has its change on the disk, and nothing is ever taken back.
class SiteLedger {
 public:
  // One job's rounds with differential privacy.
  struct Spending {
    uint64_t rounds = 0;
    // The cost of all the site's jobs together, as privacy_budget.h defines it.
    double total_cost = 0;
    // The name of the last of this job's rounds.
    std::string last_round;
  };

  virtual ~SiteLedger() = default;

  // The survivors for which the site has helped to open the sum. Empty if it never has.
  virtual absl::StatusOr<Slots> BoundTo(const std::string& job_id, const std::string& sum) = 0;
  // Stores these survivors for the sum, unless the ledger has some for it already. Gives the
  // survivors that the ledger then has.
  virtual absl::StatusOr<Slots> Bind(const std::string& job_id, const std::string& sum,
                                     const Slots& survivors) = 0;
  virtual absl::StatusOr<Spending> SpentOn(const std::string& job_id) = 0;
  virtual absl::Status Spend(const std::string& job_id, const std::string& round, double cost) = 0;
  // Random, and the same for as long as the ledger lasts.
  virtual absl::StatusOr<std::string> Secret() = 0;
};

// A SiteLedger in SQLite. The file is open only during a call, so that a trainer that has been
// replaced does not keep its successor out.
class StoredLedger final : public SiteLedger {
 public:
  explicit StoredLedger(Path path) : path_(std::move(path)) {}

  absl::StatusOr<Slots> BoundTo(const std::string& job_id, const std::string& sum) override;
  absl::StatusOr<Slots> Bind(const std::string& job_id, const std::string& sum,
                             const Slots& survivors) override;
  absl::StatusOr<Spending> SpentOn(const std::string& job_id) override;
  absl::Status Spend(const std::string& job_id, const std::string& round, double cost) override;
  absl::StatusOr<std::string> Secret() override;

 private:
  absl::Status Transact(const std::function<absl::Status(Database&)>& body) const;

  Path path_;
  std::string secret_;
};

}  // namespace regatta
