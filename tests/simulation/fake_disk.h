#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "coordinator/core/disk_op.h"

namespace regatta::simulation {

// Ends the run of one seed.
inline void Require(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(invariant);
}

// A model is one number. These stand in for training and for merging, and like them depend on the
// order of their inputs.
uint32_t Trained(uint32_t model, uint64_t round, uint32_t shard);
uint32_t Merged(uint32_t so_far, uint32_t update);
inline constexpr uint32_t kFirstModel = 1;
inline constexpr uint64_t kSamples = 96;
inline constexpr uint64_t kTestSamples = 300;
// What training on these samples adds to a mesh's model.
uint32_t MarkOf(const v1::SampleRange& range);

// The state folder, as Store promises it to be. It checks every commit that it is given.
class FakeDisk {
 public:
  struct Round {
    Progress progress;
    v1::RoundMetrics metrics;
    std::vector<v1::RoundMetrics> earlier;
    bool damaged = false;
  };

  struct StoredJob {
    JobRecord record;
    std::vector<Round> rounds;
  };

  DiskResult Execute(const DiskOp& op);

  std::map<std::string, StoredJob> jobs;
  // A copy of `jobs` as they once were.
  std::optional<std::map<std::string, StoredJob>> backup;
  // On the workers' disks, by job and worker id.
  std::map<std::string, std::set<uint32_t>> private_states;
  bool full = false;
};

}  // namespace regatta::simulation
