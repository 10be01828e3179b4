// What a simulated replica has around it.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "regatta/internal/tracker.pb.h"
#include "tests/simulation/servers.h"

namespace regatta::simulation {

// How badly the network and the trainers behave. All zero once the faults have ended.
struct Weather {
  double loss = 0;
  double duplication = 0;
  double task_failure = 0;
};

// A mesh's model is the sum of a mark for each sample trained on, so it shows one missed or
// repeated.
struct Snapshot {
  internal::TrackerState tracker;
  uint32_t model = 0;
};

// What passes between replicas, and what each version has meant.
struct Wire {
  // By term, attempt and rank.
  using Place = std::tuple<uint64_t, uint64_t, int>;
  std::map<Place, uint32_t> changes;
  std::map<Place, Snapshot> offers;
  // By job, generation and commits: the model, the round and the cursor.
  std::map<std::tuple<std::string, uint64_t, uint64_t>, std::tuple<uint32_t, uint64_t, uint64_t>>
      versions;
  std::map<std::string, int>& tally;
};

// The worker that a replica runs on.
struct MeshHost {
  EventLoop& loop;
  Process& process;
  Lighthouse& lighthouse;
  const Weather& weather;
  Wire& wire;
  std::string worker;
  uint64_t incarnation = 0;
  absl::Duration pace;
  // Makes a call to the coordinator for the task, and does what it returns with the answer.
  std::function<void(const v1::TaskRef&, const std::function<Action(Job&)>&)> call;
  std::function<std::optional<uint32_t>(Job&)> read_checkpoint;
  // Tells the coordinator that the task in hand has failed.
  Action fail_task;
};

}  // namespace regatta::simulation
