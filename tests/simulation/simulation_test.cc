// Drives the real lighthouse, coordinator and replica state machines through seeded faults. The
// invariants are checked after each event, in the other files of this folder, and at the end here.
//
// REGATTA_SEEDS=N runs seeds 1 to N. REGATTA_SEED=N runs one, and prints its faults.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <list>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "common/job/job_file.h"
#include "common/job/traits.h"
#include "tests/simulation/worker.h"

namespace regatta::simulation {
namespace {

constexpr absl::Duration kStormLength = absl::Seconds(10);
constexpr uint64_t kIntrudersGeneration = 1000000;
constexpr absl::Duration kCalmLimit = absl::Seconds(120);

// How often each fault or outcome occurred, over all seeds.
using Tally = std::map<std::string, int>;

class World {
 public:
  World(uint64_t seed, bool trace, Tally& tally) : loop_(seed), trace_(trace), tally_(tally) {}

  void Run() {
    const uint64_t workers = 2 + loop_.random().Below(3);
    for (uint64_t i = 0; i < workers; ++i) AddWorker(absl::StrCat("w", i));
    for (uint64_t jobs = 1 + loop_.random().Below(2); jobs > 0; --jobs) AddJob(workers);
    if (std::ranges::any_of(disk_.jobs,
                            [](const auto& job) { return Plan(job.second.record.spec()).mesh; }))
      ++tally_["a seed had a mesh"];
    lighthouse_.Start();
    coordinator_.Start();
    if (loop_.Chance(0.3))
      loop_.After(loop_.Within(kStormLength / 3), [this] { disk_.backup = disk_.jobs; });
    weather_ = {.loss = 0.1 * loop_.random().Uniform(),
                .duplication = 0.3,
                .task_failure = loop_.Chance(0.1) ? 0.3 : 0.03};
    const absl::Time calm = loop_.now() + kStormLength;
    for (absl::Duration at = loop_.Within(absl::Seconds(2)); at < kStormLength;
         at += loop_.Within(absl::Seconds(1.5))) {
      loop_.After(at, [this] { Strike(); });
    }
    loop_.After(kStormLength, [this, workers] { Calm(workers); });
    loop_.Every(kTick, operator_, [this] { Operate(); });
    while (loop_.now() < calm || !AllSucceeded()) {
      if (trace_ && loop_.now() >= calm + kCalmLimit) PrintJobs();
      Require(loop_.now() < calm + kCalmLimit, "every job succeeds once the faults end");
      loop_.Step();
    }
    for (const auto& [id, job] : disk_.jobs) CheckResult(job);
  }

 private:
  Worker& AddWorker(const std::string& id) {
    Worker& worker = workers_.emplace_back(
        Worker::Surroundings{loop_, lighthouse_, coordinator_, disk_, weather_, wire_}, id,
        absl::Milliseconds(50) + loop_.Within(absl::Milliseconds(600)));
    worker.Start();
    return worker;
  }

  void AddJob(uint64_t workers) {
    Random& random = loop_.random();
    constexpr std::array kPartitions = {"strided", "strided", "balanced", "local"};
    const uint64_t count = 1 + random.Below(workers);
    std::vector<std::string> settings = {
        absl::StrCat("data.partition.", kPartitions[random.Below(4)], "={}"),
        absl::StrCat("workers.count=", count),
        absl::StrCat("workers.min=", 1 + random.Below(count)),
        absl::StrCat("priority=", random.Below(2))};
    constexpr std::array kOthers = {
        R"(strategy.diloco={"rounds": 5, "sync_every": 2, "transport": "hub"})",
        R"(strategy.local_sgd={"rounds": 12, "sync_every": 2, "transport": "mesh"})",
        "strategy.ddp.epochs=6", "strategy.fsdp.epochs=6"};
    bool script = false;
    if (const uint64_t other = random.Below(6); other < kOthers.size()) {
      settings.emplace_back(kOthers[other]);
      // Its last round then falls among the faults.
      if (other == 1 && loop_.Chance(0.5)) settings.emplace_back("strategy.local_sgd.rounds=2");
      if (other > 0) {
        script = loop_.Chance(0.3);
        settings.emplace_back(loop_.Chance(0.5) ? "checkpoint.interval=1s"
                                                : "checkpoint.every_rounds=3");
      }
    } else if (settings[0].find("balanced") == std::string::npos) {
      if (loop_.Chance(0.3)) settings.emplace_back("timeouts.round=700ms");
      // The fake disk keeps every round.
      if (loop_.Chance(0.5))
        settings.insert(settings.end(), {"strategy.personalized.rounds=5", "checkpoint.keep=9"});
    }
    const std::string id = absl::StrCat("job-", disk_.jobs.size());
    JobRecord& record = disk_.jobs[id].record;
    record.set_id(id);
    record.set_quorum_key(kQuorumKey);
    record.set_state(v1::JOB_STATE_QUEUED);
    const char* model = script ? R"("model": {"script": {"path": "train.py"}})"
                               : R"("model": {"mlp": {}}, "data": {"synthetic": {}})";
    absl::StatusOr<v1::JobSpec> spec = ParseJob(absl::StrCat("{", model, R"(, "batch_size": 12,
        "strategy": {"fedavg": {"rounds": 5}}, "timeouts": {"join": "1s"}})"),
                                                settings);
    Require(spec.ok(), spec.status().ToString().c_str());
    *record.mutable_spec() = *std::move(spec);
  }

  template <typename Items>
  auto& Pick(Items& items) {
    return *std::next(items.begin(), static_cast<int>(loop_.random().Below(items.size())));
  }

  template <typename Server>
  void Crash(Server& server) {
    if (!std::exchange(server.process.up, false)) return;
    loop_.After(loop_.Within(2 * kTimeout), [&server] { server.Start(); });
  }

  // Does it if the coordinator is there to be asked.
  void AsUser(const std::function<void(Cluster&)>& request) {
    loop_.After({}, coordinator_.process, [this, request] { coordinator_.Update(request); });
  }

  // It is killed, and starts again, `times` times in quick succession.
  void Flap(Worker& worker, int times) {
    if (times == 0 || retired_.contains(&worker)) return;
    worker.Kill();
    loop_.After(kTick / 4, [this, &worker] {
      if (!worker.process.up && !retired_.contains(&worker)) worker.Start();
    });
    loop_.After(kTick + loop_.Within(2 * kTick),
                [this, &worker, times] { Flap(worker, times - 1); });
  }

  void Intrude(const std::string& job_id) {
    v1::Member member;
    member.set_id(kIntruder);
    member.set_incarnation(1);
    member.mutable_claim()->set_job_id(job_id);
    member.mutable_claim()->set_generation(kIntrudersGeneration);
    member.mutable_claim()->set_key("a guess");
    loop_.After({}, lighthouse_.process, [this, member] {
      lighthouse_.Update([&](Membership& membership) {
        membership.Heartbeat(member, lighthouse_.Accept(), loop_.now()).IgnoreError();
      });
    });
  }

  // The workers and the lighthouse live on, with what they know of a future that is now lost.
  void RestoreBackup() {
    if (!disk_.backup || !coordinator_.process.up) return;
    Crash(coordinator_);
    for (auto& [id, job] : disk_.jobs) {
      if (job.rounds.size() > disk_.backup->at(id).rounds.size())
        ++tally_["a backup undid stored rounds"];
      job = disk_.backup->at(id);
    }
  }

  void Strike() {
    Worker& worker = Pick(workers_);
    auto& job = Pick(disk_.jobs);
    const absl::Duration length = loop_.Within(2.5 * kTimeout);
    const std::vector<std::pair<const char*, Action>> faults = {
        {"kill the coordinator", [&] { Crash(coordinator_); }},
        {"kill the lighthouse", [&] { Crash(lighthouse_); }},
        {"kill the lighthouse amid a verdict",
         [&] {
           lighthouse_.CrashAmidVerdict([this] {
             ++tally_["only one replica was told of a commit"];
             Crash(lighthouse_);
           });
         }},
        {"kill a worker", [&] { worker.Kill(); }},
        {"kill a trainer", [&] { worker.KillTrainer(); }},
        {"freeze the coordinator", [&] { loop_.Freeze(coordinator_.process, length); }},
        {"freeze the lighthouse", [&] { loop_.Freeze(lighthouse_.process, length); }},
        {"freeze a worker", [&] { loop_.Freeze(worker.process, length); }},
        {"cut off a worker", [&] { worker.Cut(true, true, length); }},
        {"cut a worker from the lighthouse", [&] { worker.Cut(true, false, length); }},
        {"cut a worker from the coordinator", [&] { worker.Cut(false, true, length); }},
        {"cut the coordinator from the lighthouse", [&] { coordinator_.CutLighthouse(); }},
        {"start a worker's twin", [&] { AddWorker(worker.id()); }},
        {"make a worker flap", [&] { Flap(worker, 12); }},
        {"claim a job as an intruder", [&] { Intrude(job.first); }},
        {"take a backup", [&] { disk_.backup = disk_.jobs; }},
        {"restore the backup", [&] { RestoreBackup(); }},
        {"fill the disk",
         [&] {
           disk_.full = true;
           loop_.After(length, [this] { disk_.full = false; });
         }},
        {"damage the latest round",
         [&] {
           if (!job.second.rounds.empty()) job.second.rounds.back().damaged = true;
         }},
        {"pause a job",
         [&] {
           AsUser([id = job.first](Cluster& c) { (*c.FindJob(id))->Pause("ada").IgnoreError(); });
         }},
        {"drain or evict a worker", [&] {
           AsUser([id = worker.id(), at_once = loop_.Chance(0.5)](Cluster& cluster) {
             cluster.Dismiss(id, at_once, "ada").IgnoreError();
           });
         }}};
    const auto& [name, strike] = Pick(faults);
    ++tally_[name];
    if (trace_) {
      std::cout << loop_.now() - absl::UnixEpoch() << ": " << name << " (" << worker.id() << ", "
                << job.first << ", " << length << ")\n";
    }
    strike();
  }

  void Calm(uint64_t originals) {
    weather_ = {};
    for (auto twin = std::next(workers_.begin(), static_cast<int>(originals));
         twin != workers_.end(); ++twin) {
      twin->Kill();
      retired_.insert(&*twin);
    }
  }

  // Restarts workers, as systemd would, and resumes jobs, as their user would.
  void Operate() {
    if (!loop_.Chance(0.3)) return;
    for (Worker& worker : workers_) {
      if (!worker.process.up && !retired_.contains(&worker)) worker.Start();
    }
    AsUser([this](Cluster& cluster) {
      for (const auto& [id, stored] : disk_.jobs) {
        Job& job = **cluster.FindJob(id);
        if (job.record().state() == v1::JOB_STATE_FAILED) {
          const std::string& reason = job.record().reason();
          Require(reason.starts_with("three tries") || reason == "damaged" ||
                      absl::StrContains(reason, "in a row were lost"),
                  "only repeated failures fail a job");
          ++tally_["a job failed"];
        }
        if (!job.queued() && !job.running()) job.Resume("ada").IgnoreError();
      }
    });
  }

  void PrintJobs() const {
    for (const v1::JobStatus& job : coordinator_.cluster().ListJobs(true, loop_.now())) {
      std::cout << job.ShortDebugString() << '\n';
    }
    for (const v1::WorkerStatus& worker : coordinator_.cluster().ListWorkers()) {
      std::cout << worker.ShortDebugString() << '\n';
    }
  }

  bool AllSucceeded() const {
    return std::ranges::all_of(disk_.jobs, [](const auto& entry) {
      return entry.second.record.state() == v1::JOB_STATE_SUCCEEDED;
    });
  }

  void CheckResult(const FakeDisk::StoredJob& job) {
    const v1::JobSpec& spec = job.record.spec();
    const Plan plan(spec);
    const Progress& last = job.rounds.back().progress;
    Require(
        last.round() == TotalRounds(plan, CountersOf(last)) && last.eval().round() == last.round(),
        "a job succeeds only once its last round is stored and evaluated");
    Require(job.record.generation() < kIntrudersGeneration, "an intruder touches no job's quorum");
    Require(last.position().owed().empty(), "a job succeeds only once no sample is owed");
    if (last.round() > TotalRounds(plan) && plan.sync_every > 0)
      ++tally_["owed samples took another round"];
    for (const auto& [reason, count] : job.record.rejected_updates())
      ++tally_["rejected as " + reason];
    if (last.omitted_shards() > 0) ++tally_["a shard was omitted"];
    if (last.clients_size() > 1) ++tally_["clients were mixed"];
    Require(!last.finish_due(), "a job succeeds only once its script has finished");
    if (IsScript(spec)) ++tally_["a script finished in a mesh"];
    if (last.short_steps() > 0) ++tally_["a script's joined batch shrank"];
    Require(last.short_steps() == 0 || plan.joined_batch_shrinks,
            "only a script's steps fall short");
    if (plan.steps_together() && !IsLocal(spec)) {
      Require(last.samples() == 6 * kSamples, "ddp and fsdp train whole epochs");
      Require(last.short_steps() > 0 ||
                  last.round() == 6 * DivideRoundingUp(kSamples, uint64_t{spec.batch_size()} *
                                                                     spec.workers().count()),
              "ddp and fsdp keep the joined batch, whoever is present");
    }
    if (last.omitted_shards() > 0 || plan.one_stream || plan.mesh) return;
    uint32_t undisturbed = kFirstModel;
    for (uint64_t round = 1; round <= last.round(); ++round) {
      const uint32_t base = std::exchange(undisturbed, 0);
      for (uint32_t shard = 0; shard < spec.workers().count(); ++shard) {
        undisturbed = Merged(undisturbed, Trained(base, round, shard));
      }
    }
    Require(last.digest() == undisturbed, "a job that lost no shard ends as an undisturbed one");
    ++tally_["compared with an undisturbed run"];
  }

  EventLoop loop_;
  bool trace_;
  Tally& tally_;
  FakeDisk disk_;
  Weather weather_;
  Wire wire_{.changes = {}, .offers = {}, .versions = {}, .tally = tally_};
  Lighthouse lighthouse_{loop_};
  Coordinator coordinator_{loop_, lighthouse_, disk_};
  std::list<Worker> workers_;
  std::set<const Worker*> retired_;
  Process operator_{.up = true, .backlog = {}};
};

uint64_t Setting(const char* variable, uint64_t fallback) {
  const char* text = std::getenv(variable);
  uint64_t value = 0;
  return text != nullptr && absl::SimpleAtoi(text, &value) ? value : fallback;
}

// Fewer may miss one of the rare outcomes that the test looks for.
constexpr uint64_t kDefaultSeeds = 3400;
constexpr int kLeastMeshSeeds = 2000;

TEST(Simulation, InvariantsHoldThroughSeededFaults) {
  const uint64_t only = Setting("REGATTA_SEED", 0);
  const uint64_t last = only > 0 ? only : Setting("REGATTA_SEEDS", kDefaultSeeds);
  Tally tally;
  for (uint64_t seed = std::max<uint64_t>(only, 1); seed <= last; ++seed) {
    try {
      World(seed, /*trace=*/only > 0, tally).Run();
    } catch (const std::exception& broken) {
      FAIL() << "Broken: " << broken.what() << ".\nReplay it with REGATTA_SEED=" << seed
             << " build/tests/unit_tests --gtest_filter='Simulation.*'";
    }
  }
  for (const auto& [outcome, count] : tally) RecordProperty(outcome, count);
  if (only > 0 || last < kDefaultSeeds) return;
  EXPECT_GE(tally["a seed had a mesh"], kLeastMeshSeeds);
  for (const char* outcome : {"a job failed",
                              "a shard was omitted",
                              "rejected as stale",
                              "rejected as repeated",
                              "rejected as non_finite",
                              "compared with an undisturbed run",
                              "a replica healed",
                              "a mesh rolled back",
                              "shards were dealt anew",
                              "clients were mixed",
                              "work outlived an aborted attempt",
                              "only one replica was told of a commit",
                              "a backup undid stored rounds",
                              "owed samples took another round",
                              "a mesh was stored for a pause",
                              "a replica voted against",
                              "a replica gave up",
                              "a commit was not applied",
                              "a script finished in a mesh",
                              "a script's joined batch shrank"}) {
    EXPECT_GT(tally[outcome], 0) << "No seed reached: " << outcome;
  }
}

// That program is the test above, linked with a Replica that does not rewind an aborted attempt's
// training.
TEST(PlantedBug, TheSimulationCatchesAReplicaThatDoesNotRewind) {
  // NOLINTNEXTLINE(bugprone-command-processor): the command is a constant.
  FILE* const program = popen("env -i '" PLANTED_BUG "' --gtest_filter='Simulation.*'", "r");
  ASSERT_NE(program, nullptr);
  std::string output;
  for (int next = 0; (next = std::fgetc(program)) != EOF;) output += static_cast<char>(next);
  EXPECT_NE(pclose(program), 0);
  EXPECT_THAT(output, testing::HasSubstr("Broken: a mesh's model was trained once on each sample"));
}

}  // namespace
}  // namespace regatta::simulation
