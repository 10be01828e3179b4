// Which workers can sit in which of a job's slots.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/job/plan.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

// What a job asks of workers.
struct Demand {
  const Plan& plan;
  // By slot: the id of the only worker that may sit there, or "". May be empty.
  const std::vector<std::string>& owners;
  // Incarnations that the job has given up on, and why.
  const std::map<uint64_t, std::string>& barred;
};

using Workers = std::vector<const v1::WorkerInfo*>;

// The device on which the worker would train the job.
const v1::Device& DeviceFor(const v1::JobSpec& spec, const v1::WorkerInfo& worker);

// Whether `pattern` is the device's kind, or whole words of its name: "A10" is not an A100.
bool DeviceMatches(std::string_view pattern, const v1::Device& device);

// Fills as many of the `open` slots as possible. It uses a maximum matching, so that a worker that
// fits anywhere does not take the only slot that another worker fits. Earlier workers get earlier
// slots.
std::map<uint32_t, const v1::WorkerInfo*> Match(const Demand& demand,
                                                const std::vector<uint32_t>& open,
                                                const Workers& workers);

// How many of all the job's slots these workers could fill at once.
size_t MostSeated(const Demand& demand, const Workers& workers);

// How far a job has come.
struct Standing {
  // The fewest workers with which it can go on.
  uint32_t least_workers = 1;
  // Whether it has stored a round, and whether it has workers now.
  bool begun = false;
  bool staffed = false;
};

// Those of the `offered` workers that the job should be matched with. A worker without a data
// folder would fail a job that reads files, so it is left out. The exception is a job that has not
// begun, if too few of the `connected` workers have a folder: it fails at once, and says why.
//
// `data.dataset` may name a repository on a hub, which needs no folder. So such a job, once begun,
// does try the worker when it cannot do without it, or when it has others to go on with and too few
// workers with a folder to fill its slots.
Workers WorthSeating(const Demand& demand, const Standing& standing, Workers offered,
                     const Workers& connected);

// Says what the first few `open` slots need, and why the `spare` workers do not fit them.
std::string ExplainShortage(const Demand& demand, const std::vector<uint32_t>& open,
                            const Workers& spare);

}  // namespace regatta
