#include <cmath>

#include "common/job/deal.h"
#include "common/job/plan.h"
#include "common/numeric/codec.h"
#include "tests/support.h"

namespace regatta {
namespace {

using testing::ElementsAre;

std::vector<uint64_t> SizesOf(const Deal& deal) {
  std::vector<uint64_t> sizes;
  for (const Ranges& share : deal.shares) {
    sizes.push_back(0);
    for (const v1::SampleRange& range : share) sizes.back() += SizeOf(range);
  }
  return sizes;
}

TEST(Deal, SitesOfAnySizesEndEachEpochTogether) {
  const v1::JobSpec job = JobWith(
      {"strategy.ddp.epochs=2", "batch_size=10", "workers.count=3", "data.partition.local={}"});
  const uint64_t total = 0 + 2 + 203;
  ASSERT_EQ(TotalRounds(Plan(job), {.epoch_size = total}), 14);
  // Rows that an absent site has missed do not make the job longer.
  EXPECT_EQ(TotalRounds(Plan(job), {.epoch_size = total, .round = 9, .samples = 3}), 14);
  for (const uint64_t rows : {0, 2, 203}) {
    uint64_t position = 0;
    for (uint64_t step = 0; step < 14; ++step) {
      const v1::SampleRange share = SiteShare(job, total, rows, step);
      EXPECT_EQ(std::exchange(position, share.end()), share.begin());
      EXPECT_TRUE(step % 7 != 6 || position == (step / 7 + 1) * rows);
    }
  }
}

TEST(Deal, EqualSitesTakeWholeBatches) {
  const v1::JobSpec job = JobWith({"strategy.ddp={}", "batch_size=10", "workers.count=3"});
  std::vector<uint64_t> sizes(4);
  for (uint64_t step = 0; step < 4; ++step) sizes[step] = SizeOf(SiteShare(job, 69, 23, step));
  EXPECT_THAT(sizes, ElementsAre(10, 10, 3, 10));
}

TEST(Deal, AnEpochsLastStepIsShortAndNothingIsPadded) {
  const v1::JobSpec job = JobWith({"strategy.ddp={}", "batch_size=10", "workers.count=3"});
  const Deal first = DealRound(Plan(job), 32, {}, {9, 1, 0});
  EXPECT_THAT(SizesOf(first), ElementsAre(10, 10, 10));
  const Deal last = DealRound(Plan(job), 32, first.next, {9, 1, 0});
  EXPECT_THAT(SizesOf(last), ElementsAre(0, 1, 1));
  EXPECT_EQ(last.next.cursor(), 32);
}

TEST(Deal, AStepTakenTogetherHasABatchForEachSlotWhoeverIsThere) {
  for (const char* strategy : {"strategy.ddp={}", "strategy.fsdp={}"}) {
    const v1::JobSpec job = JobWith({strategy, "batch_size=10", "workers.count=3"});
    EXPECT_THAT(SizesOf(DealRound(Plan(job), 1000, {}, {0})), ElementsAre(30));
    EXPECT_THAT(SizesOf(DealRound(Plan(job), 1000, {}, {0, 0})), ElementsAre(15, 15));
  }
}

Plan ScriptUnderDdp(const std::string& setting) {
  return Plan(JobWith({R"(model={"script": {"path": "train.py"}})", "data={}", "batch_size=10",
                       "strategy.ddp.epochs=2", "workers.count=3", "workers.min=1", setting}));
}

TEST(Deal, AScriptGetsMoreThanItsBatchOnlyIfTheJobSaysThatItCanTakeIt) {
  EXPECT_THAT(SizesOf(DealRound(ScriptUnderDdp("seed=0"), 1000, {}, {0, 0})), ElementsAre(10, 10));
  for (const char* setting : {"micro_batch_size=10", "data.partition.balanced={}"})
    EXPECT_THAT(SizesOf(DealRound(ScriptUnderDdp(setting), 1000, {}, {0, 0})), ElementsAre(15, 15));
}

TEST(Deal, AJobWhoseJoinedBatchShrinksTakesMoreStepsForItsEpochs) {
  const Plan plan = ScriptUnderDdp("seed=0");
  JobCounters so_far{.epoch_size = 65};
  ASSERT_EQ(TotalRounds(plan, so_far), 6);
  v1::DataPosition position;
  // After the first step, one worker is left.
  for (; so_far.round < TotalRounds(plan, so_far); ++so_far.round) {
    position = DealRound(plan, 65, position, std::vector<double>(so_far.round == 0 ? 3 : 1)).next;
    so_far.samples = position.cursor();
  }
  EXPECT_EQ(so_far.samples, 2 * 65);
  EXPECT_EQ(so_far.round, 1 + 4 + 7);
}

TEST(Deal, BalancedSharesFollowSpeedAndNobodyIsLeftUnmeasured) {
  const auto sizes = [](const char* strategy, const std::vector<double>& speeds) {
    const v1::JobSpec job =
        JobWith({strategy, "batch_size=10", "workers.count=3", "data.partition.balanced={}"});
    return SizesOf(DealRound(Plan(job), 1000, {}, speeds));
  };
  EXPECT_THAT(sizes("strategy.ddp={}", {1, 3, 0}), ElementsAre(5, 15, 10));
  EXPECT_THAT(sizes("strategy.ddp={}", {1, 1e9, 1}), ElementsAre(1, 28, 1));
  EXPECT_THAT(sizes("strategy.diloco.sync_every=5", {1, 2.5}), ElementsAre(30, 70));
}

TEST(Deal, EveryPositionIsDealtOnceWhoeverComesAndGoes) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    Random random(seed);
    const uint64_t epoch = 1 + random.Below(200);
    const uint64_t steps = 1 + random.Below(6);
    const bool balanced = random.Below(2) == 0;
    const v1::JobSpec job =
        JobWith({absl::StrCat("strategy.local_sgd.sync_every=", steps), "batch_size=7",
                 balanced ? "data.partition.balanced={}" : "seed=0"});
    v1::DataPosition position;
    std::map<uint64_t, int> counts;
    const auto count = [&](const v1::SampleRange& range) {
      EXPECT_EQ(range.begin() / epoch, (range.end() - 1) / epoch);
      for (uint64_t i = range.begin(); i < range.end(); ++i) EXPECT_EQ(++counts[i], 1);
    };
    for (int round = 0; round < 12; ++round) {
      std::vector<double> speeds(1 + random.Below(5));
      for (double& speed : speeds) speed = static_cast<double>(random.Below(50));
      const Deal deal = DealRound(Plan(job), epoch, position, speeds);
      position = deal.next;
      for (const Ranges& share : deal.shares) {
        uint64_t batches = 0;
        for (const v1::SampleRange& range : share) batches += DivideRoundingUp(SizeOf(range), 7);
        ASSERT_TRUE(balanced || batches <= steps) << seed;
        if (random.Below(6) == 0) {
          position.mutable_owed()->Add(share.begin(), share.end());
        } else {
          std::ranges::for_each(share, count);
        }
      }
    }
    std::ranges::for_each(position.owed(), count);
    ASSERT_EQ(counts.size(), position.cursor()) << seed;
    ASSERT_EQ(counts.rbegin()->first + 1, position.cursor()) << seed;
  }
}

// Gives the decoded values, and leaves the errors in `values`.
std::vector<float> RoundTrip(Codec codec, std::vector<float>& values) {
  std::string codes(CodeBytes(codec, values.size()), 0);
  std::vector<float> scales(ScaleCount(codec, values.size()));
  Encode(codec, values, codes, scales);
  std::vector<float> decoded(values.size());
  AddDecoded(codec, codes, scales, decoded);
  return decoded;
}

TEST(Codec, EachBlockHasItsOwnScaleAndTheErrorIsWhatIsMissing) {
  Random random(1);
  std::vector<float> values(600);
  const auto size_at = [](size_t i) { return i < 256 ? 1e-6F : (i < 512 ? 0.0F : 1e6F); };
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = size_at(i) * static_cast<float>(2 * random.Uniform() - 1);
  }
  for (const Codec codec : {Codec::kBf16, Codec::kInt8}) {
    std::vector<float> errors = values;
    const std::vector<float> decoded = RoundTrip(codec, errors);
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_LE(std::abs(errors[i]), size_at(i) / 253) << i;
      ASSERT_EQ(values[i] - decoded[i], errors[i]) << i;
    }
  }
}

TEST(Codec, NaNAndInfinityAreNotHidden) {
  for (const Codec codec : {Codec::kBf16, Codec::kInt8}) {
    for (const float bad : {NAN, -NAN, INFINITY, -INFINITY}) {
      std::vector<float> values = {1, bad, 2};
      EXPECT_FALSE(std::isfinite(RoundTrip(codec, values)[1]));
    }
  }
}

}  // namespace
}  // namespace regatta
