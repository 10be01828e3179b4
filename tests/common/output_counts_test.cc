#include "common/job/output_counts.h"

#include <gtest/gtest.h>

#include <random>

namespace regatta {
namespace {

struct Sample {
  float score;
  bool positive;
};

double AucByPairs(const std::vector<Sample>& samples) {
  double ordered = 0;
  double pairs = 0;
  for (const Sample& high : samples) {
    for (const Sample& low : samples) {
      if (!high.positive || low.positive) continue;
      pairs += 1;
      ordered += high.score == low.score ? 0.5 : static_cast<double>(high.score > low.score);
    }
  }
  return ordered / pairs;
}

// Bins of any fixed width would fail on the scores that lie close together.
TEST(OutputCounts, TheAucIsRightHoweverTheScoresLieAndAreSplit) {
  v1::JobSpec job;
  job.mutable_data()->mutable_partition()->mutable_local();
  job.mutable_evaluation()->add_metrics("auc");
  for (const float spread : {0.0F, 1e-5F, 1.0F, 1e6F}) {
    for (const size_t sites : {1, 2, 300}) {
      std::mt19937 random(sites);
      std::normal_distribution<float> normal;
      std::vector<Sample> samples;
      std::vector<OutputCounter> counters(sites, OutputCounter(job, {}));
      for (size_t i = 0; i < 9000; ++i) {
        const bool positive = i % 3 == 0;
        const float scale = i % 7 == 0 ? 50 : spread;
        samples.push_back({-3 + scale * (normal(random) + (positive ? 1.0F : 0.0F)), positive});
        counters[i * i % 9001 % sites].AddClass({&samples.back().score, 1}, positive ? 1 : 0);
      }
      v1::OutputCounts total;
      for (OutputCounter& counter : counters)
        ASSERT_TRUE(AddCounts(std::move(counter).Finish(), total).ok());
      NamedFigures figures;
      AddFigures(job, total, figures);
      EXPECT_NEAR(figures.at("auc"), AucByPairs(samples), 0.001) << spread << " at " << sites;
    }
  }
}

TEST(OutputCounts, OneClassAloneHasNoAuc) {
  v1::JobSpec job;
  job.mutable_evaluation()->add_metrics("auc");
  job.mutable_evaluation()->add_metrics("recall");
  OutputCounter counter(job, {});
  for (const float score : {-1.0F, 2.0F}) counter.AddClass({&score, 1}, 1);
  NamedFigures figures;
  AddFigures(job, std::move(counter).Finish(), figures);
  EXPECT_FALSE(figures.contains("auc"));
  EXPECT_EQ(figures.at("recall"), 0.5);
}

}  // namespace
}  // namespace regatta
