#include "coordinator/core/placement.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr size_t kExplained = 4;

// " nvidia a100 sxm4 " for "NVIDIA A100-SXM4".
std::string Words(std::string_view text) {
  std::string words = " ";
  for (const char c : absl::StrCat(text, " ")) {
    if (absl::ascii_isalnum(c)) {
      words += absl::ascii_tolower(c);
    } else if (words.back() != ' ') {
      words += ' ';
    }
  }
  return words;
}

const std::string* PatternOf(const v1::Workers& workers, uint32_t slot) {
  if (workers.devices().empty()) return nullptr;
  return &workers.devices(workers.devices_size() == 1 ? 0 : static_cast<int>(slot));
}

std::string_view OwnerOf(const Demand& demand, uint32_t slot) {
  return slot < demand.owners.size() ? std::string_view(demand.owners[slot]) : "";
}

bool LacksDataFolder(const v1::WorkerInfo* worker) {
  return std::ranges::count(worker->capabilities(), "data_dir") == 0;
}

// Whether the job's `data.dataset` could name a repository on a hub. A worker makes the same test,
// in regatta/recipes/_texts.py, of a path that its data folder lacks.
bool MayBeOnHub(const v1::JobSpec& job) {
  static constexpr std::array kFileEndings = {".json", ".jsonl", ".parquet", ".csv", ".tsv",
                                              ".txt",  ".arrow", ".gz",      ".zst"};
  const std::string& path = job.data().dataset().path();
  const auto ends_with = [&](const char* ending) { return absl::EndsWithIgnoreCase(path, ending); };
  return job.data().has_dataset() && std::ranges::count(path, '/') <= 1 &&
         std::ranges::none_of(kFileEndings, ends_with);
}

// What keeps the worker out of every slot of the job; empty if nothing does.
std::string JobLack(const Demand& demand, const std::vector<std::string>& capabilities,
                    const v1::WorkerInfo& worker) {
  if (const auto barred = demand.barred.find(worker.incarnation()); barred != demand.barred.end()) {
    return barred->second;
  }
  for (const std::string& capability : capabilities) {
    if (std::ranges::count(worker.capabilities(), capability) > 0) continue;
    if (!RunsUserCode(demand.plan.job()) && !worker.builtin_refusal().empty())
      return "cannot train the built-in models: " + Printable(worker.builtin_refusal());
    if (capability == "model:torchscript") return "was not started with --allow-torchscript";
    if (IsScriptCapability(capability) &&
        std::ranges::count(worker.capabilities(), "model:script") == 0)
      return "was not started with --allow-scripts";
    if (capability.starts_with("script:"))
      return absl::StrCat("was not started with --script ",
                          demand.plan.job().model().script().name(), "=FILE");
    return "does not support " + capability;
  }
  for (const auto& [key, value] : demand.plan.job().workers().labels()) {
    const auto label = worker.labels().find(key);
    if (label == worker.labels().end() || label->second != value) {
      return absl::StrCat("lacks the label ", key, "=", value);
    }
  }
  return "";
}

// Finds a maximum matching of workers to slots, by Kuhn's algorithm of augmenting paths.
class Matcher {
 public:
  Matcher(const Demand& demand, const Workers& workers) : demand_(demand) {
    const std::vector<std::string> capabilities = RequiredCapabilities(demand.plan);
    const std::set<std::string_view> owners(demand.owners.begin(), demand.owners.end());
    for (const v1::WorkerInfo* worker : workers) {
      if (!JobLack(demand, capabilities, *worker).empty()) continue;
      candidates_.push_back({.worker = worker, .owner = owners.contains(worker->id())});
    }
  }

  std::map<uint32_t, const v1::WorkerInfo*> Fill(const std::vector<uint32_t>& open) {
    size_t filled = 0;
    for (const uint32_t slot : open) {
      if (filled == candidates_.size()) break;
      // What a failed search has visited leads nowhere until the matching changes.
      if (!Augment(slot)) continue;
      ++filled;
      ++search_;
    }
    std::map<uint32_t, const v1::WorkerInfo*> seats;
    for (const Candidate& candidate : candidates_) {
      if (candidate.slot) seats[*candidate.slot] = candidate.worker;
    }
    return seats;
  }

 private:
  struct Candidate {
    const v1::WorkerInfo* worker;
    bool owner;
    std::optional<uint32_t> slot = std::nullopt;
    uint64_t visited = 0;
  };

  bool Fits(const Candidate& candidate, uint32_t slot) const {
    const std::string_view owner = OwnerOf(demand_, slot);
    if (owner.empty() ? candidate.owner : owner != candidate.worker->id()) return false;
    const std::string* pattern = PatternOf(demand_.plan.job().workers(), slot);
    return pattern == nullptr ||
           DeviceMatches(*pattern, DeviceFor(demand_.plan.job(), *candidate.worker));
  }

  bool Augment(uint32_t slot) {
    for (Candidate& candidate : candidates_) {
      if (candidate.slot || !Fits(candidate, slot)) continue;
      candidate.slot = slot;
      return true;
    }
    for (Candidate& candidate : candidates_) {
      if (!candidate.slot || candidate.visited == search_ || !Fits(candidate, slot)) continue;
      candidate.visited = search_;
      if (!Augment(*candidate.slot)) continue;
      candidate.slot = slot;
      return true;
    }
    return false;
  }

  const Demand& demand_;
  std::vector<Candidate> candidates_;
  uint64_t search_ = 1;
};

std::string DescribeSlot(const Demand& demand, uint32_t slot) {
  const std::string_view owner = OwnerOf(demand, slot);
  const std::string* pattern = PatternOf(demand.plan.job().workers(), slot);
  return absl::StrCat("slot ", slot, " needs ", owner.empty() ? "a worker" : "worker ", owner,
                      pattern == nullptr ? "" : " with device " + Quoted(*pattern));
}

}  // namespace

const v1::Device& DeviceFor(const v1::JobSpec& spec, const v1::WorkerInfo& worker) {
  return IsScript(spec) && worker.has_script_device() ? worker.script_device() : worker.device();
}

bool DeviceMatches(std::string_view pattern, const v1::Device& device) {
  if (absl::EqualsIgnoreCase(pattern, "cpu") || absl::EqualsIgnoreCase(pattern, "cuda")) {
    return absl::EqualsIgnoreCase(pattern, device.kind());
  }
  return absl::StrContains(Words(device.name()), Words(pattern));
}

std::map<uint32_t, const v1::WorkerInfo*> Match(const Demand& demand,
                                                const std::vector<uint32_t>& open,
                                                const Workers& workers) {
  return Matcher(demand, workers).Fill(open);
}

size_t MostSeated(const Demand& demand, const Workers& workers) {
  std::vector<uint32_t> slots(SeatsOf(demand.plan.job()));
  std::iota(slots.begin(), slots.end(), 0);
  return Match(demand, slots, workers).size();
}

Workers WorthSeating(const Demand& demand, const Standing& standing, Workers offered,
                     const Workers& connected) {
  const v1::JobSpec& job = demand.plan.job();
  if (std::ranges::none_of(offered, LacksDataFolder) || DataPathsOf(job).empty()) return offered;
  if (MayBeOnHub(job) || !standing.begun) {
    const size_t wanted =
        standing.begun && standing.staffed ? SeatsOf(job) : standing.least_workers;
    Workers readers = connected;
    std::erase_if(readers, LacksDataFolder);
    if (MostSeated(demand, readers) < wanted) return offered;
  }
  std::erase_if(offered, LacksDataFolder);
  return offered;
}

std::string ExplainShortage(const Demand& demand, const std::vector<uint32_t>& open,
                            const Workers& spare) {
  std::vector<std::string> parts;
  for (size_t i = 0; i < std::min(open.size(), kExplained); ++i) {
    parts.push_back(DescribeSlot(demand, open[i]));
  }
  if (open.size() > kExplained)
    parts.push_back("and " + Counted(open.size() - kExplained, "more slot"));
  const std::vector<std::string> capabilities = RequiredCapabilities(demand.plan);
  for (size_t i = 0; i < std::min(spare.size(), kExplained); ++i) {
    std::string lack = JobLack(demand, capabilities, *spare[i]);
    // A spare worker that fits an open slot is one that WorthSeating has left out.
    if (lack.empty() && !Match(demand, open, {spare[i]}).empty())
      lack = "was not started with --data-dir";
    if (lack.empty()) {
      lack = demand.plan.job().workers().devices().empty()
                 ? "has another id"
                 : "has device " + Quoted(DeviceFor(demand.plan.job(), *spare[i]).name());
    }
    parts.push_back(absl::StrCat(spare[i]->id(), " ", lack));
  }
  return absl::StrJoin(parts, "; ");
}

}  // namespace regatta
