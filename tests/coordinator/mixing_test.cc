#include <cmath>
#include <numbers>
#include <numeric>

#include "coordinator/aggregation/low_rank.h"
#include "coordinator/aggregation/trust.h"
#include "coordinator/core/clients.h"
#include "tests/support.h"

namespace regatta {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

v1::JobSpec ClientsWith(const std::string& trust) {
  return JobWith(
      {"workers.count=4", "strategy.personalized.trust=" + trust,
       "strategy.personalized.trust." +
           std::string(absl::StrContains(trust, "uniform") ? "first_round=1" : "temperature=1")});
}

std::vector<double> FirstRow(const std::string& trust, const std::vector<double>& scores,
                             const std::vector<bool>& present = {true, true, true, true}) {
  Matrix all = NoScores(scores.size());
  all[0] = scores;
  return TrustMatrix(ClientsWith(trust).strategy().personalized().trust(), 1, present, all)[0];
}

auto Near(const std::vector<double>& values, double tolerance = 1e-9) {
  return Pointwise(DoubleNear(tolerance), values);
}

TEST(Trust, AtTemperatureOneWeightsAreInverseToPerplexityAndThePublishedRuleSaturates) {
  v1::Trust::Validation settings;
  const auto scores = [&] {
    std::vector<double> row = {30, 35, 40, 45};
    for (double& score : row) score = ScoreOfLoss(settings, std::log(score));
    return row;
  };
  const double sum = 1. / 30 + 1. / 35 + 1. / 40 + 1. / 45;
  EXPECT_THAT(FirstRow("{}", scores()),
              Near({1 / (30 * sum), 1 / (35 * sum), 1 / (40 * sum), 1 / (45 * sum)}));
  settings.set_score("perplexity");
  EXPECT_THAT(FirstRow("{}", scores()), Near({0.9933, 0.0067, 0.00005, 0.0000003}, 1e-4));
}

TEST(Trust, TopKAndThresholdCutTheRowButAThresholdSparesTheBestTwo) {
  const std::vector<double> scores = {std::numbers::ln2, std::log(1), std::log(4), std::log(3)};
  EXPECT_THAT(FirstRow(R"({"top_k": 3})", scores), Near({2. / 9, 0, 4. / 9, 3. / 9}));
  EXPECT_THAT(FirstRow(R"({"threshold": 0})", scores), Near({2. / 9, 0, 4. / 9, 3. / 9}));
  EXPECT_THAT(FirstRow(R"({"threshold": 9})", scores), Near({0, 0, 4. / 7, 3. / 7}));
}

TEST(Trust, NothingGoesToAnAbsentClientOrToAScoreThatIsNotFinite) {
  EXPECT_THAT(FirstRow("{}", {-1, NAN, -INFINITY, -1}), ElementsAre(0.5, 0, 0, 0.5));
  EXPECT_THAT(FirstRow("{}", {-1e308, INFINITY, 5, -1e308}, {true, true, false, true}),
              ElementsAre(0.5, 0, 0, 0.5));
  EXPECT_THAT(FirstRow("{}", {NAN, NAN, NAN, NAN}), ElementsAre(1, 0, 0, 0));
  EXPECT_THAT(FirstRow(R"({"uniform": {}})", {0, 0, 0, 0}, {false, true, true, true}),
              ElementsAre(1, 0, 0, 0));
}

TEST(Trust, PredictionsAreComparedOverTheLabelsOfEitherAndEqualOnesScoreZero) {
  const auto predicting = [](std::vector<uint32_t> labels, std::vector<float> probabilities) {
    Predictions list;
    list.Add()->mutable_labels()->Assign(labels.begin(), labels.end());
    list[0].mutable_probabilities()->Assign(probabilities.begin(), probabilities.end());
    return list;
  };
  const Predictions own = predicting({1, 5}, {0.5, 0.25});
  const Predictions close = predicting({1, 7}, {0.25, 0.25});
  const Predictions far = predicting({0}, {1});
  EXPECT_THAT(PredictionScores({&own, &close, &far})[0], Near({0, -3, -7}));
  EXPECT_THAT(PredictionScores({&own, &own})[1], Near({0, 0}));
}

ClientAdapter RandomAdapter(Random& random, size_t rank, double scale, double samples) {
  ClientAdapter adapter{{rank, 9, std::vector<double>(rank * 9)},
                        {7, rank, std::vector<double>(7 * rank)},
                        scale,
                        samples,
                        rank};
  for (Factor* factor : {&adapter.a, &adapter.b}) {
    for (double& value : factor->values) value = random.Normal();
  }
  return adapter;
}

std::vector<double> ChangeOf(const ClientAdapter& adapter) {
  std::vector<double> change(adapter.b.rows * adapter.a.columns);
  for (size_t i = 0; i < change.size(); ++i) {
    for (size_t k = 0; k < adapter.a.rows; ++k) {
      change[i] += adapter.scale * adapter.b.values[i / adapter.a.columns * adapter.a.rows + k] *
                   adapter.a.values[k * adapter.a.columns + i % adapter.a.columns];
    }
  }
  return change;
}

TEST(FlexLora, IdenticalClientsKeepTheirChangeAtAnyRank) {
  Random random(1);
  for (const size_t rank : {1, 3, 7, 12}) {
    const ClientAdapter same = RandomAdapter(random, rank, 5.6, 10);
    std::vector<ClientAdapter> adapters(3, same);
    MergeByProducts(adapters);
    for (const ClientAdapter& adapter : adapters)
      EXPECT_THAT(ChangeOf(adapter), Near(ChangeOf(same), 1e-7)) << rank;
  }
}

TEST(FlexLora, DoesNotDependOnTheClientsOrder) {
  Random random(2);
  std::vector<ClientAdapter> forward = {RandomAdapter(random, 2, 11, 5),
                                        RandomAdapter(random, 4, 8, 1),
                                        RandomAdapter(random, 3, 9, 30)};
  std::vector<ClientAdapter> backward(forward.rbegin(), forward.rend());
  MergeByProducts(forward);
  MergeByProducts(backward);
  for (size_t i = 0; i < 3; ++i) {
    EXPECT_THAT(forward[i].a.values, Near(backward[2 - i].a.values));
    EXPECT_THAT(forward[i].b.values, Near(backward[2 - i].b.values));
  }
}

TEST(LowRank, FactorsThatAreAllZeroGiveZerosAndNoNan) {
  for (const auto merge : {MergeByProducts, MergeByNorms}) {
    Random random(3);
    std::vector<ClientAdapter> adapters = {RandomAdapter(random, 2, 1, 1),
                                           RandomAdapter(random, 3, 1, 1)};
    for (ClientAdapter& adapter : adapters) std::ranges::fill(adapter.b.values, 0);
    merge(adapters);
    EXPECT_THAT(ChangeOf(adapters[1]), testing::Each(0));
    EXPECT_GT(std::inner_product(adapters[1].a.values.begin(), adapters[1].a.values.end(),
                                 adapters[1].a.values.begin(), 0.0),
              0.1);
  }
}

// Whoever is absent and whichever rounds are checkpoints, a rollback finds its states.
TEST(PrivateStates, ThoseOfTheKeptCheckpointsAreNamedAndFewOthers) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    Random random(seed);
    Commit commit;
    commit.spec = ClientsWith("{}");
    const uint32_t keep = 1 + random.Below(3);
    commit.spec.mutable_checkpoint()->set_keep(keep);
    std::vector<uint32_t> needed;
    uint32_t latest = 0;
    for (uint32_t round = 1; round < 30; ++round) {
      commit.progress.set_round(round);
      if (random.Below(2) == 0) commit.progress.set_checkpoint_round(round);
      std::vector<Outcome> trained(round == 1 ? 1 : random.Below(2));
      for (Outcome& outcome : trained) {
        outcome.upload = std::make_shared<std::string>();
        outcome.result.set_private_state(latest = round);
      }
      AddClients(trained, commit);
      if (IsCheckpoint(commit.progress)) needed.push_back(latest);
      if (needed.size() > keep) needed.erase(needed.begin());
      const auto& names = commit.progress.clients(0).names();
      ASSERT_EQ(*names.rbegin(), latest);
      ASSERT_LE(names.size(), keep + 1);
      for (const uint32_t name : needed) ASSERT_THAT(names, testing::Contains(name)) << seed;
    }
  }
}

}  // namespace
}  // namespace regatta
