#include "coordinator/core/timelines.h"

#include "tests/support.h"

namespace regatta {
namespace {

TEST(Timelines, AWorkerThatVanishesHasFailedUnlessItWasDrainedOrItsJobStopped) {
  Timelines timelines;
  const Sighting::Worker steady{"steady", "<b>"};
  timelines.Observe({{"job", {steady, {"lost", "idle"}, {"drained", "idle"}}}}, At(0));
  timelines.Observe({{"job", {steady, {"lost", "training"}, {"drained", "idle", true}}}}, At(2));
  timelines.Observe({{"job", {steady}}}, At(5));
  timelines.Observe({}, At(6));
  timelines.Observe({{"job", {steady}}}, At(7));
  const auto& lanes = timelines.jobs().at("job").lanes;
  EXPECT_EQ(lanes.at("lost").totals.at("training"), absl::Seconds(2));
  EXPECT_EQ(lanes.at("lost").totals.at("failed"), absl::Seconds(3));
  EXPECT_EQ(lanes.at("drained").totals.at("failed"), absl::ZeroDuration());
  EXPECT_EQ(lanes.at("steady").totals.at("other"), absl::Seconds(6));
  EXPECT_EQ(lanes.at("steady").spans.size(), 2);
}

TEST(Timelines, TheyDoNotGrowWithTimeWorkersOrJobs) {
  Timelines timelines;
  for (int i = 0; i < 600; ++i) {
    const std::string fresh = absl::StrCat(i);
    timelines.Observe(
        {{"long", {{"a", i % 2 == 0 ? "idle" : "sending"}, {fresh, "idle"}}}, {fresh, {}}}, At(i));
  }
  EXPECT_EQ(timelines.jobs().size(), 22);
  EXPECT_TRUE(timelines.jobs().contains("598"));
  EXPECT_EQ(timelines.jobs().at("long").lanes.size(), 34);
  EXPECT_EQ(timelines.jobs().at("long").lanes.at("a").spans.size(), 500);
}

}  // namespace
}  // namespace regatta
