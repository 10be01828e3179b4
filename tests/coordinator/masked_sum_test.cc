// A real Job and real sites' PrivateWork, through seeded faults between any two of their steps. The
// test plays a curious coordinator too: it keeps all that the sites have ever sent.
#include <cmath>
#include <cstring>

#include "common/job/privacy_budget.h"
#include "coordinator/core/job.h"
#include "engine/hub/tensors.h"
#include "engine/site/private_work.h"
#include "tests/support.h"

namespace regatta {
namespace {

constexpr size_t kChangedValues = 6;
constexpr uint64_t kMaskedRounds = 3;

class LedgerInMemory final : public SiteLedger {
 public:
  absl::StatusOr<Slots> BoundTo(const std::string& /*job_id*/, const std::string& sum) override {
    return bound_.contains(sum) ? bound_.at(sum) : Slots();
  }
  absl::StatusOr<Slots> Bind(const std::string& /*job_id*/, const std::string& sum,
                             const Slots& survivors) override {
    return bound_.try_emplace(sum, survivors).first->second;
  }
  absl::StatusOr<Spending> SpentOn(const std::string& /*job_id*/) override { return spent_; }
  absl::Status Spend(const std::string& /*job_id*/, const std::string& round,
                     double cost) override {
    spent_ = {spent_.rounds + 1, spent_.total_cost + cost, round};
    return absl::OkStatus();
  }
  absl::StatusOr<std::string> Secret() override { return "secret"; }

 private:
  std::map<std::string, Slots> bound_;
  Spending spent_;
};

uint64_t RowsAt(uint32_t slot) { return 10 + 7 * slot * slot; }

std::vector<float> ChangeAt(uint32_t slot, uint64_t round) {
  Random random(slot, Stream::kShuffle, {round});
  std::vector<float> change = {8, -8};
  while (change.size() < kChangedValues) change.push_back(static_cast<float>(random.Normal()));
  return change;
}

class Federation {
 public:
  Federation(uint64_t seed, std::map<std::string, int>& tally) : random_(seed), tally_(tally) {
    const uint64_t count = 3 + random_.Below(4);
    noisy_ = random_.Below(4) == 0;
    std::vector<std::string> settings = {absl::StrCat("workers.count=", count),
                                         "data.partition.local={}", "privacy.secure_aggregation={}",
                                         absl::StrCat("strategy.fedavg.rounds=", kMaskedRounds)};
    if (noisy_)
      settings.emplace_back(R"(privacy.differential={"clip_norm":1,"noise_multiplier":1})");
    if (random_.Below(3) == 0) settings.emplace_back("strategy.fedavg.weighting=uniform");
    if (random_.Below(4) == 0) settings.emplace_back("strategy.fedavg.fraction=0.8");
    if (random_.Below(4) == 0) settings.push_back(absl::StrCat("workers.min=", count));
    *stored_.mutable_spec() = JobWith(settings);
    stored_.set_id("job");
    stored_.set_state(v1::JOB_STATE_RUNNING);
    for (uint32_t slot = 0; slot < count; ++slot) Restart(sites_[slot]);
    StartCoordinator();
  }

  void Run() {
    for (int step = 0; stored_.state() != v1::JOB_STATE_SUCCEEDED; ++step) {
      ASSERT_LT(step, 20000) << job_->Status({}).waiting_for();
      ASSERT_NE(stored_.state(), v1::JOB_STATE_FAILED) << stored_.reason();
      const auto slot = static_cast<uint32_t>(random_.Below(sites_.size()));
      if (step < 300 && random_.Below(16) == 0) Strike(slot);
      if (step >= 300 || random_.Below(12) == 0) Seat(slot);
      Work(slot);
      job_->Advance({}, /*may_begin=*/true, At(step));
      if (absl::StrContains(job_->Status({}).waiting_for(), "same sites")) ++tally_["waited"];
      // A crash may come before the disk has done its work.
      if (random_.Below(3) > 0) RunDisk();
      if (testing::Test::HasFailure()) return;
    }
    EXPECT_EQ(rounds_.back().round(), kMaskedRounds);
    if (noisy_) {
      EXPECT_GE(stored_.private_rounds(), opened_rounds_);
    }
  }

 private:
  struct Site {
    LedgerInMemory ledger;
    std::unique_ptr<PrivateWork> work;
    uint64_t incarnation = 0;
    // The sum that it is in, and the keys of those who are in it too.
    std::string sum;
    KeysBySlot keys;
    bool sent_changes = false;
    std::vector<uint32_t> plain;
  };

  void Restart(Site& site) {
    site.work = std::make_unique<PrivateWork>(site.ledger);
    site.incarnation = random_.Next();
  }

  void StartCoordinator() {
    outbox_.clear();
    job_ = std::make_unique<Job>(stored_, Latest(), random_.Next(), date_, outbox_);
    for (const auto& [slot, site] : sites_) {
      if (random_.Below(4) > 0) Seat(slot);
    }
  }

  std::optional<Progress> Latest() const {
    return rounds_.empty() ? std::nullopt : std::optional(rounds_.back());
  }

  void Seat(uint32_t slot) {
    if (!job_->running() || job_->roster().members().contains(slot)) return;
    v1::WorkerInfo worker;
    worker.set_id(absl::StrCat("w", slot));
    worker.set_incarnation(sites_[slot].incarnation);
    job_->Seat(slot, worker);
  }

  void Strike(uint32_t slot) {
    const uint64_t fault = random_.Below(10);
    if (fault < 2) {
      // With a rollback.
      if (fault == 0 && rounds_.size() > 1) rounds_.pop_back();
      return StartCoordinator();
    }
    if (!job_->roster().members().contains(slot)) return;
    const v1::Task task = job_->AssignmentOf(slot).task();
    ++tally_[absl::StrCat("lost at ", task.has_sum() ? KindOf(task.sum()) : KindOf(task))];
    if (fault < 4) {
      // Only its trainer.
      sites_[slot].work = std::make_unique<PrivateWork>(sites_[slot].ledger);
      return;
    }
    // It is one that leaves on purpose, so that the job does not blame itself.
    job_->Drain(slot, "");
    job_->Unseat(slot, "lost", date_);
    Restart(sites_[slot]);
  }

  void Work(uint32_t slot) {
    if (!job_->roster().members().contains(slot)) return;
    v1::Member pulse;
    pulse.mutable_claim()->set_job_id("job");
    pulse.mutable_claim()->set_generation(job_->record().generation());
    job_->Observe(slot, pulse);
    const v1::Assignment assignment = job_->AssignmentOf(slot);
    if (!assignment.has_task()) return;
    const v1::Task& task = assignment.task();
    Site& site = sites_[slot];
    if (!task.has_sum()) site.sum = NameOfSum(task);
    PrivateWork::Outgoing outgoing =
        (task.has_sum() ? site.work->TakeStep(assignment) : DoTask(assignment)).value();
    EXPECT_EQ(outgoing.result.samples() + outgoing.result.shard_samples(), 0);
    EXPECT_LE(outgoing.result.data().train_samples(), 1);
    if (task.has_sum() && !outgoing.result.sum().dropped()) Watch(assignment, outgoing);
    Upload upload = task.has_initialize() ? std::make_shared<std::string>() : nullptr;
    if (outgoing.changes) {
      upload =
          std::make_shared<std::string>(reinterpret_cast<const char*>(outgoing.changes->data()),
                                        kChangedValues * sizeof(uint32_t));
    }
    *outgoing.result.mutable_ref() = task.ref();
    ASSERT_OK(job_->Accept(outgoing.result, upload, date_));
  }

  absl::StatusOr<PrivateWork::Outgoing> DoTask(const v1::Assignment& assignment) {
    const uint32_t slot = assignment.slot();
    v1::TaskResult result;
    std::optional<SiteChanges> changes;
    if (assignment.task().has_describe()) {
      result.mutable_data()->set_train_samples(RowsAt(slot));
      result.mutable_data()->set_test_samples(RowsAt(slot));
    } else if (!assignment.task().has_initialize()) {
      result.set_samples(RowsAt(slot));
      result.set_loss_sum(slot);
    }
    if (assignment.task().has_train()) {
      const std::vector<float> change = ChangeAt(slot, assignment.task().train().round());
      const std::string zeros(kChangedValues * sizeof(float), '\0');
      const TensorViews trained{{{"w", DType::kF32, {kChangedValues}}},
                                {{reinterpret_cast<const char*>(change.data()), zeros.size()}}};
      changes =
          SiteChanges::Measure(assignment.job(), trained.layout, {zeros}, trained.Source()).value();
    }
    return sites_[slot].work->Conceal(assignment, result, changes);
  }

  // Checks what the coordinator could make of a site's answer and of all the earlier ones.
  void Watch(const v1::Assignment& assignment, const PrivateWork::Outgoing& outgoing) {
    const v1::SumStep& step = assignment.task().sum();
    const v1::JobSpec& spec = assignment.job();
    const uint32_t slot = assignment.slot();
    Site& site = sites_[slot];
    if (step.has_share()) site.keys = {step.share().keys().begin(), step.share().keys().end()};
    if (step.has_send()) site.sent_changes = outgoing.changes.has_value();
    if (outgoing.changes) {
      const double share = step.send().weights().empty()
                               ? 1.0 / static_cast<double>(Plan(spec).shards_per_round)
                               : static_cast<double>(RowsAt(slot)) / step.send().weights(0);
      site.plain.clear();
      for (const float value : ChangeAt(slot, rounds_.back().round() + 1))
        site.plain.push_back(std::llround(value * (share * 0x1p27)));
      EXPECT_NE(*outgoing.changes, site.plain);
    }
    if (!step.has_reveal()) return;
    const Slots survivors(step.reveal().survivors().begin(), step.reveal().survivors().end());
    for (const auto& [owner, share] : outgoing.result.sum().revealed()) {
      const bool of_seed = survivors.contains(owner);
      EXPECT_EQ(revealed_.try_emplace(site.keys.at(owner).masking(), of_seed).first->second,
                of_seed)
          << "both kinds of share of one site";
      if (!of_seed) ++tally_["a dropout's key was revealed"];
    }
    // The sum of the weights comes with new keys.
    if (outgoing.result.sum().has_keys()) return;
    if (++helpers_[site.keys.begin()->second.masking()] !=
        spec.privacy().secure_aggregation().threshold())
      return;
    const auto [opened, first] = opened_.try_emplace(site.sum, survivors);
    EXPECT_EQ(opened->second, survivors) << site.sum << " was opened for two sets of sites";
    if (!first) ++tally_["a sum was opened again"];
    opened_rounds_ += site.sent_changes ? 1 : 0;
    if (noisy_) {
      EXPECT_GE(stored_.private_rounds(), opened_rounds_)
          << "it is paid for before it can be opened";
    }
  }

  void CheckSum(const Commit& commit) {
    std::vector<uint32_t> masked(kChangedValues);
    std::vector<uint32_t> plain(kChangedValues);
    uint64_t rows = 0;
    for (const Update& update : commit.updates) {
      rows += RowsAt(update.shard);
      for (size_t i = 0; i < kChangedValues; ++i) {
        uint32_t word = 0;
        std::memcpy(&word, &(*update.upload)[i * sizeof word], sizeof word);
        masked[i] += word;
        plain[i] += sites_[update.shard].plain[i];
      }
    }
    EXPECT_GE(commit.updates.size(), commit.spec.privacy().secure_aggregation().threshold());
    EXPECT_EQ(commit.metrics.samples(), noisy_ ? 0 : rows);
    if (noisy_) return;
    ChangeMasker(commit.opening.masks).Apply(masked);
    EXPECT_EQ(masked, plain);
    // Every site has changed the first value by the whole range.
    EXPECT_NEAR(static_cast<int32_t>(masked[0]) * 0x1p-27 / commit.opening.shares, 8, 1e-5);
    ++tally_[commit.updates.size() < sites_.size() ? "a sum of some" : "a sum of all"];
  }

  void RunDisk() {
    for (const DiskOp& op : std::exchange(outbox_, {})) {
      if (const auto* save = std::get_if<SaveJob>(&op.action)) stored_ = save->record;
      if (const auto* restore = std::get_if<Restore>(&op.action)) stored_ = restore->record;
      if (const auto* spend = std::get_if<SpendBudget>(&op.action)) stored_ = spend->record;
      if (const auto* save = std::get_if<SaveEvaluation>(&op.action))
        rounds_.back() = save->progress;
      if (const auto* commit = std::get_if<Commit>(&op.action)) {
        if (commit->base) CheckSum(*commit);
        rounds_.push_back(commit->progress);
      }
      job_->OnDiskDone(op, Latest(), date_);
    }
  }

  Random random_;
  std::map<std::string, int>& tally_;
  bool noisy_;
  absl::Time date_ = At(0);
  JobRecord stored_;
  std::vector<Progress> rounds_;
  std::vector<DiskOp> outbox_;
  std::unique_ptr<Job> job_;
  std::map<uint32_t, Site> sites_;
  // By a site's public key: whether the shares that have been revealed are of its seed.
  std::map<std::string, bool> revealed_;
  // By an attempt's first key: how many sites have revealed their shares.
  std::map<std::string, uint32_t> helpers_;
  std::map<std::string, Slots> opened_;
  uint64_t opened_rounds_ = 0;
};

TEST(MaskedSums, AreExactAndOpenForOneSetOfSitesThroughSeededFaults) {
  std::map<std::string, int> tally;
  for (uint64_t seed = 1; seed <= 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Federation(seed, tally).Run();
  }
  for (const char* outcome :
       {"lost at describe", "lost at train", "lost at evaluate", "lost at share", "lost at send",
        "lost at reveal", "a dropout's key was revealed", "a sum of some", "a sum of all",
        "a sum was opened again", "waited"}) {
    EXPECT_GT(tally[outcome], 0) << "No seed reached: " << outcome;
    RecordProperty(outcome, tally[outcome]);
  }
}

}  // namespace
}  // namespace regatta
