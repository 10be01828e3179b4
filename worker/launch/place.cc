#include "worker/launch/place.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/rpc/address.h"
#include "worker/launch/slurm_lists.h"

namespace regatta {
namespace {

using Place = internal::LaunchPlace;
using Names = std::initializer_list<const char*>;

constexpr uint32_t kDefaultPort = 29500;
// These ports lie below the range from which the kernel assigns ports.
constexpr uint32_t kFirstSlurmPort = 15000;
constexpr uint32_t kSlurmPorts = 14000;
// Slurm numbers its batch, external and interactive steps from here, or since 26.05 below zero.
constexpr int64_t kFirstSpecialStep = 0xfffffff0;

struct Launcher {
  const char* name;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

// Innermost first: torchrun and mpirun are often started within a Slurm job.
constexpr std::array<Launcher, 6> kLaunchers = {{
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"openmpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    // MVAPICH 3 renamed the variables of MVAPICH2.
    {"mvapich", "MVP_COMM_WORLD_RANK", "MVP_COMM_WORLD_SIZE", "MVP_COMM_WORLD_LOCAL_RANK",
     "MVP_COMM_WORLD_LOCAL_SIZE"},
    {"mvapich", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
     "MV2_COMM_WORLD_LOCAL_SIZE"},
    {"mpich", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"slurm", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""},
}};

// A script under a launcher takes no flags of ours, so messages name the variable too.
constexpr const char* kBackendSetting = "--backend (or REGATTA_BACKEND)";

// Reads environment variables, and keeps the first error. An empty variable counts as absent.
class Reader {
 public:
  explicit Reader(const Environment& environment) : environment_(environment) {}

  const absl::Status& error() const { return error_; }

  // The first of the names that is set, or null.
  const char* Find(Names names) const {
    const auto* found = std::ranges::find_if(names, [this](const char* name) {
      const auto entry = environment_.find(name);
      return entry != environment_.end() && !entry->second.empty();
    });
    return found == names.end() ? nullptr : *found;
  }

  std::string Text(Names names) const {
    const char* name = Find(names);
    return name == nullptr ? "" : environment_.at(name);
  }

  template <typename Parse>
  auto Parsed(Names names, Parse parse) {
    std::optional<typename decltype(parse(""))::value_type> value;
    if (const char* name = Find(names)) {
      const auto parsed = parse(environment_.at(name));
      if (parsed.ok()) value = *parsed;
      if (!parsed.ok()) error_.Update(Prefixed(name, parsed.status()));
    }
    return value;
  }

  template <typename Whole = uint32_t>
  std::optional<Whole> Number(Names names) {
    return Parsed(names, [](std::string_view text) -> absl::StatusOr<Whole> {
      if (Whole value = 0; absl::SimpleAtoi(text, &value)) return value;
      return absl::InvalidArgumentError(Quoted(text) + " is not a whole number.");
    });
  }

  void Require(bool ok, std::string_view problem) {
    if (!ok) error_.Update(absl::InvalidArgumentError(problem));
  }

 private:
  const Environment& environment_;
  absl::Status error_;
};

std::optional<int64_t> SlurmStep(Reader& read) {
  return read.Number<int64_t>({"SLURM_STEP_ID", "SLURM_STEPID"});
}

// Whether this process was started by a Slurm job script itself, and not by srun. Such a script has
// the job's variables too, but is only one process.
bool InJobScript(Reader& read) {
  const std::optional<int64_t> step = SlurmStep(read);
  return step ? *step < 0 || *step >= kFirstSpecialStep : read.Text({"ENVIRONMENT"}) == "BATCH";
}

// The step's variables come before the job's. SLURM_LAUNCH_NODE_IPADDR and SLURM_SRUN_COMM_PORT are
// srun's own, and of no use.
void ReadSlurm(Reader& read, Place& place) {
  const std::vector<uint32_t> tasks =
      read.Parsed({"SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"}, ExpandCounts)
          .value_or(std::vector<uint32_t>());
  place.set_size(read.Number({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"})
                     .value_or(std::accumulate(tasks.begin(), tasks.end(), 0U)));
  if (const uint32_t node = read.Number({"SLURM_NODEID"}).value_or(0); node < tasks.size()) {
    place.set_local_size(std::min(tasks[node], place.size()));
  }
  // The first node has rank 0 under every distribution but "arbitrary".
  if (!read.Text({"SLURM_DISTRIBUTION"}).starts_with("arbitrary")) {
    place.set_master_host(
        read.Parsed({"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"}, FirstHost)
            .value_or(""));
  }
  const uint64_t job = read.Number({"SLURM_JOB_ID", "SLURM_JOBID"}).value_or(0);
  const auto step = static_cast<uint32_t>(SlurmStep(read).value_or(0));
  if (!place.master_host().empty()) {
    place.set_master_port(kFirstSlurmPort + (job * 101 + step) % kSlurmPorts);
  }
}

std::optional<Place> ReadLauncher(const Launcher& launcher, Reader& read) {
  const bool slurm = std::string_view(launcher.name) == "slurm";
  // An allocation's shell has Slurm's size, and no rank.
  if (read.Find({launcher.rank, slurm ? "" : launcher.size}) == nullptr) return std::nullopt;
  Place place;
  place.set_launcher(launcher.name);
  place.set_rank(read.Number({launcher.rank}).value_or(0));
  place.set_size(read.Number({launcher.size}).value_or(0));
  place.set_local_size(read.Number({launcher.local_size}).value_or(0));
  place.set_local_rank(read.Number({launcher.local_rank}).value_or(place.rank()));
  if (slurm) ReadSlurm(read, place);
  read.Require(read.Find({launcher.rank}) != nullptr && place.rank() < place.size(),
               absl::StrCat(launcher.rank, " and ", launcher.size,
                            " must both be set, the first below the second. Set or unset both."));
  return place;
}

bool Matches(const Place& place, std::string_view wanted) {
  const bool mpi = place.launcher() != "torchrun" && place.launcher() != "slurm";
  // MVAPICH 4 starts its ranks with MPICH's launcher, Hydra.
  return wanted == "auto" || wanted == place.launcher() || (wanted == "mpi" && mpi) ||
         (wanted == "mvapich" && place.launcher() == "mpich");
}

// Job scripts export RANK or WORLD_SIZE for PyTorch's sake, often once for all their tasks, so that
// every task has RANK=0. This tells whether those two variables only repeat, or fall short of, what
// the launcher `real` says. Every rank must come to the same answer, so the answer cannot depend on
// RANK's value.
bool DefersTo(const Place& real, const std::string& wanted, Reader& read) {
  if (read.Find({"TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"}) != nullptr ||
      wanted == "torchrun")
    return false;
  const std::optional<uint32_t> size = read.Number({"WORLD_SIZE"});
  const std::optional<uint32_t> rank = read.Number({"RANK"});
  const bool starts_ranks = real.size() > 1 && !(real.launcher() == "slurm" && InJobScript(read));
  if (!size || !rank) return true;
  if (!starts_ranks) return false;
  if (*size == real.size() || (wanted != "auto" && wanted != "none")) return true;
  // A task may start several ranks of its own, but then rank 0 is in the first task.
  read.Require(
      *size == 1 || (*size > real.size() && (*rank > 0 || real.rank() == 0)),
      absl::StrCat("RANK is ", *rank, " and WORLD_SIZE is ", *size, ", but this is process ",
                   real.rank(), " of the ", real.size(), " that ", real.launcher(),
                   " started. Unset both, or choose with ", kBackendSetting, "."));
  return false;
}

// What the launchers that are present say, innermost first.
std::vector<Place> ReadLaunchers(const std::string& wanted, Reader& read) {
  std::vector<Place> found;
  for (const Launcher& launcher : std::span(kLaunchers).subspan(1)) {
    if (std::optional<Place> place = ReadLauncher(launcher, read)) found.push_back(*place);
  }
  const bool only_says_alone = read.Find({"RANK"}) == nullptr && read.Text({"WORLD_SIZE"}) == "1";
  const bool ignored = found.empty() ? only_says_alone : DefersTo(found.front(), wanted, read);
  if (ignored) return found;
  if (std::optional<Place> place = ReadLauncher(kLaunchers.front(), read))
    found.insert(found.begin(), *place);
  return found;
}

Place Choose(std::vector<Place> found, const std::string& wanted, Reader& read) {
  Place alone;
  alone.set_launcher("none");
  alone.set_size(1);
  const bool script = !found.empty() && found.back().launcher() == "slurm" && InJobScript(read);
  if (script) {
    read.Require(
        found.back().size() == 1 || wanted == "none" || (found.size() > 1 && wanted != "slurm"),
        absl::StrCat(
            "this Slurm job has ", found.back().size(),
            " tasks, but srun did not start this process. Put `srun` before the command."));
    found.back().set_size(1);
  }
  auto chosen = std::ranges::find_if(found, [&](const Place& p) { return Matches(p, wanted); });
  // srun sets MPICH's PMI variables too, but Slurm's own variables say more.
  if (wanted == "auto" && found.size() == 2 && found[0].launcher() == "mpich" &&
      read.Find({"MPI_LOCALRANKID"}) == nullptr && found[0].size() == found[1].size()) {
    ++chosen;
  }
  read.Require(
      chosen != found.end() || wanted == "auto" || wanted == "none",
      absl::StrCat(kBackendSetting, ": the variables of ", wanted,
                   " are not set. Start it with that launcher, or leave the setting out."));
  const Place& place = chosen == found.end() ? alone : *chosen;
  for (const Place& other : found) {
    read.Require(
        place.size() > 1 || other.size() == 1,
        absl::StrCat(other.launcher(), " started ", other.size(), " processes, but under ",
                     place.launcher(), " each would train alone. Set ", kBackendSetting, " to ",
                     other.launcher(), ", or have the inner launcher join them all."));
  }
  const uint32_t world_size =
      wanted == "auto" ? read.Number({"WORLD_SIZE"}).value_or(place.size()) : place.size();
  read.Require(world_size == place.size(),
               absl::StrCat("WORLD_SIZE is ", world_size, ", but ", place.launcher(), " started ",
                            place.size(), ". Correct or unset WORLD_SIZE, or set ", kBackendSetting,
                            " to ", place.launcher(), "."));
  read.Require(!found.empty() || read.Find({"PMIX_RANK", "PMI_ID", "LOCAL_RANK"}) == nullptr,
               "a launcher gave this process a rank, but not their number, so each would train "
               "alone. Set RANK, WORLD_SIZE and MASTER_ADDR.");
  return place;
}

void FindMaster(const PlaceOverrides& overrides, Reader& read, Place& place) {
  const bool agent = place.launcher() == "torchrun" && overrides.master_host.empty() &&
                     !overrides.master_port &&
                     read.Text({"TORCHELASTIC_USE_AGENT_STORE"}) == "True";
  place.set_store_is_served(agent);
  if (read.Find({"MASTER_ADDR"}) != nullptr) place.set_master_host(read.Text({"MASTER_ADDR"}));
  // With every rank here, nothing needs to listen beyond loopback.
  if (!agent && !place.master_host().empty() && place.local_size() == place.size()) {
    place.set_master_host("127.0.0.1");
  }
  if (!overrides.master_host.empty()) place.set_master_host(overrides.master_host);
  const uint32_t port =
      place.master_port() > 0 || place.master_host().empty() ? place.master_port() : kDefaultPort;
  place.set_master_port(
      overrides.master_port.value_or(read.Number({"MASTER_PORT"}).value_or(port)));
  const Address master{place.master_host().empty() ? "localhost" : place.master_host(), 1};
  read.Require(
      ParseAddress("", master.ToString()).ok() && std::ranges::count(master.host, ':') != 1,
      "the master's address, " + Quoted(master.host) + ", is not a host without a port.");
  read.Require(
      place.master_port() <= 0xffff && (place.master_port() > 0 || place.master_host().empty()),
      "the master's port must be from 1 to 65535.");
}

}  // namespace

std::vector<std::string> LauncherNames() {
  std::vector<std::string> names = {"auto", "none", "mpi"};
  for (const Launcher& launcher : kLaunchers) {
    if (names.back() != launcher.name) names.emplace_back(launcher.name);
  }
  return names;
}

absl::StatusOr<Place> FindPlace(const Environment& environment, const PlaceOverrides& overrides) {
  Reader read(environment);
  Place place = Choose(ReadLaunchers(overrides.launcher, read), overrides.launcher, read);
  if (overrides.launcher == "mvapich") place.set_launcher("mvapich");
  if (place.size() == 1) place.set_local_size(1);
  if (place.size() > 1) FindMaster(overrides, read, place);
  RETURN_IF_ERROR(read.error());
  return place;
}

}  // namespace regatta
