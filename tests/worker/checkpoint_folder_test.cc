#include "worker/launch/checkpoint_folder.h"

#include <cmath>

#include "absl/strings/str_split.h"
#include "common/job/encoding.h"
#include "common/json/document.h"
#include "common/results/results.h"
#include "tests/support.h"

namespace regatta {
namespace {

internal::LaunchOrder OrderFor(const LaunchRecord& record) {
  internal::LaunchOrder order;
  *order.mutable_job() = record.job();
  return order;
}

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::string TextOf(const Path& path) { return ReadWholeFile(path, 1 << 20).value(); }

void Damage(const Path& path) {
  std::string bytes = TextOf(path);
  bytes.back() ^= 1;
  ASSERT_OK(WriteWholeFile(path, bytes));
}

std::vector<Json> JsonLinesOf(const std::string& text) {
  std::vector<Json> lines;
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty()))
    lines.push_back(Json::parse(line));
  // The fixtures are from before these fields.
  for (Json& line : lines) {
    if (!line["eval"].is_object()) continue;
    for (const char* newer : {"judged_by", "higher_is_better"}) line["eval"].erase(newer);
  }
  return lines;
}

std::vector<int> ColumnOf(const std::string& metrics, const char* key) {
  std::vector<int> values;
  for (const Json& line : JsonLinesOf(metrics)) values.push_back(line.at(key));
  return values;
}

class LaunchCheckpoints : public testing::Test {
 protected:
  LaunchCheckpoints() {
    *own.mutable_job() =
        ParseJob(R"({"model": {"mlp": {}}, "data": {"synthetic": {}}, "batch_size": 8,
                     "strategy": {"ddp": {"steps": 8}}, "workers": {"count": 2},
                     "checkpoint": {"every_rounds": 1, "keep": 2}})",
                 {})
            .value();
    own.mutable_data()->set_format(kDataFormat);
    own.mutable_data()->set_train_samples(32);
  }

  // Makes `out` a copy of a fixture's, and `own` the job of its latest checkpoint.
  void UseFixture(const Path& name) {
    opened.reset();
    Discard(out);
    std::filesystem::create_directories(out);
    std::filesystem::copy(Path(FIXTURES) / name, out, std::filesystem::copy_options::recursive);
    own = ReadLaunchRecords(checkpoints).at(0);
  }

  // Starts as a launch does. Gives the round that it goes on from, or zero.
  absl::StatusOr<uint64_t> Start(bool overwrite = false) {
    opened.reset();
    absl::StatusOr<CheckpointFolder> folder = CheckpointFolder::Open(out);
    if (!folder.ok()) return folder.status();
    opened = std::make_unique<CheckpointFolder>(*std::move(folder));
    const auto resumed = opened->Resume(own, overwrite);
    if (!resumed.ok()) return resumed.status();
    return RoundOf(opened->latest());
  }

  // With a line for every round from the first.
  LaunchRecord RecordAt(uint64_t round, std::optional<double> loss = {}) const {
    LaunchRecord record = own;
    internal::TrackerState& tracker = *record.mutable_tracker();
    tracker.clear_lines();
    tracker.mutable_progress()->set_round(round);
    tracker.mutable_progress()->set_samples(16 * round);
    for (uint64_t line = 1; line <= round; ++line) tracker.add_lines()->set_round(line);
    if (!loss) return record;
    v1::EvalResult& eval = *tracker.mutable_progress()->mutable_eval();
    eval.set_round(round);
    eval.set_loss(*loss);
    *tracker.mutable_lines()->rbegin()->mutable_eval() = eval;
    return record;
  }

  void Store(uint64_t round, std::optional<double> loss = {}) const {
    TensorWriter writer =
        TensorWriter::Create(opened->Scratch(), {{"w", DType::kF32, {1}}}).value();
    ASSERT_OK(writer.Append(0, std::string(4, static_cast<char>(round))));
    ASSERT_OK(writer.Finish().status());
    ASSERT_OK(opened->Add(RecordAt(round, loss)));
  }

  // The rounds that have files. Each must have both.
  std::vector<uint64_t> OnDisk() const {
    std::vector<uint64_t> rounds;
    for (const auto& [round, path] : RoundFiles(checkpoints, "safetensors")) {
      EXPECT_TRUE(Exists(RoundFile(checkpoints, round, "record"))) << round;
      rounds.push_back(round);
    }
    EXPECT_EQ(RoundFiles(checkpoints, "record").size(), rounds.size());
    return rounds;
  }

  LaunchRecord Best() const { return opened->Best().value_or(LaunchRecord()); }

  std::string MetricsOf(const LaunchRecord& record) const {
    const TempFolder staging;
    EXPECT_EQ(opened->Export(record, staging.path()), absl::OkStatus());
    EXPECT_TRUE(Exists(staging / kModelFile));
    return TextOf(staging / kMetricsFile);
  }

  internal::LaunchOrder Order() const {
    internal::LaunchOrder order;
    *order.mutable_job() = own.job();
    order.set_out(out);
    return order;
  }

  Path DefaultFolder() const {
    const Path before = std::filesystem::current_path();
    std::filesystem::current_path(temp.path());
    Path folder = ResultsFolder::Default(ClaimantOf(Order()), /*unfinished=*/false);
    std::filesystem::current_path(before);
    return folder;
  }

  v1::Strategy::Ddp& Ddp() { return *own.mutable_job()->mutable_strategy()->mutable_ddp(); }
  void SetBatch(uint32_t batch_size, uint32_t ranks) {
    own.mutable_job()->set_batch_size(batch_size);
    own.mutable_job()->mutable_workers()->set_count(ranks);
  }

  TempFolder temp;
  Path out = temp / "runs/finished";
  Path checkpoints = out / kCheckpointsFolder;
  LaunchRecord own;
  std::unique_ptr<CheckpointFolder> opened;
};

TEST_F(LaunchCheckpoints, TheLastFewAndTheBestStayAndANanIsNeverTheBest) {
  ASSERT_EQ(Start().value(), 0);
  EXPECT_TRUE(opened->empty());
  Store(1, NAN);
  EXPECT_FALSE(opened->Best().has_value());
  Store(2);
  ASSERT_OK(opened->AddEvaluation(RecordAt(2, 0.5)));
  Store(4, 0.7);
  Store(5, NAN);
  Store(6);
  Store(6, 0.9);
  EXPECT_THAT(OnDisk(), ElementsAre(2, 5, 6));
  ASSERT_EQ(Start().value(), 6);
  EXPECT_EQ(opened->latest().tracker().progress().eval().loss(), 0.9);
  EXPECT_THAT(ColumnOf(MetricsOf(opened->latest()), "round"), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_EQ(JsonLinesOf(MetricsOf(Best())).back()["eval"]["loss"], 0.5);
}

TEST_F(LaunchCheckpoints, ARollbackGivesTheJobAndTheScheduleOfThatCheckpoint) {
  for (const char* damaged : {"record", "safetensors"}) {
    opened.reset();
    Discard(out);
    SetBatch(8, 2);
    own.mutable_tracker()->mutable_schedule()->set_step(1);
    ASSERT_OK(Start().status());
    Store(2, 0.5);
    SetBatch(16, 1);
    own.mutable_tracker()->mutable_schedule()->set_step(2);
    ASSERT_EQ(Start().value(), 2);
    Store(3, 0.1);
    EXPECT_EQ(opened->Peek(OrderFor(own)).value_or(LaunchRecord()).job().workers().count(), 1);
    Damage(RoundFile(checkpoints, 3, damaged));
    ASSERT_EQ(Start().value(), 2);
    EXPECT_EQ(opened->latest().job().workers().count(), 2);
    EXPECT_EQ(opened->latest().tracker().schedule().step(), 1);
    EXPECT_EQ(opened->latest().tracker().stored_round(), 2);
    Store(4);
    EXPECT_THAT(OnDisk(), ElementsAre(2, 4));
    EXPECT_EQ(RoundOf(Best()), 2);
  }
}

TEST_F(LaunchCheckpoints, WhatAKillLeavesIsRemovedAndAScriptsFilesAreNot) {
  ASSERT_OK(Start().status());
  for (const uint64_t round : {1, 2, 3}) Store(round);
  for (const char* name :
       {"next.part", "record.part", "round-000001.safetensors", "round-000001.record",
        "round-000007.record", "round-000007.safetensors", "out/round-000009.record"})
    temp.Write(checkpoints / name, "x");
  ASSERT_EQ(Start().value(), 3);
  EXPECT_FALSE(Exists(checkpoints / "next.part") || Exists(checkpoints / "record.part"));
  EXPECT_THAT(OnDisk(), ElementsAre(2, 3, 7));
  Store(4);
  EXPECT_THAT(OnDisk(), ElementsAre(3, 4));
  EXPECT_TRUE(Exists(checkpoints / "out/round-000009.record"));
}

TEST_F(LaunchCheckpoints, TheCatalogTakesNoLock) {
  ASSERT_OK(Start().status());
  Store(1);
  const std::unique_ptr<Catalog> second = Catalog::Open(checkpoints / kLaunchCatalog).value();
  EXPECT_EQ(second->KeptRounds(kLaunchJobId).value().size(), 1);
}

TEST_F(LaunchCheckpoints, AMissingCatalogOrANewerFormatIsRefusedAndNothingIsRemoved) {
  ASSERT_OK(Start().status());
  Store(1);
  opened.reset();
  RemoveLaunchCatalog(checkpoints);
  for (int again = 0; again < 2; ++again) EXPECT_TRUE(FailsWith(Start(), "is missing or empty"));
  LaunchRecord newer = RecordAt(1);
  newer.set_format(kLaunchFormat + 1);
  const std::string body = newer.SerializeAsString();
  temp.Write(RoundFile(checkpoints, 1, "record"),
             absl::StrCat(absl::Hex(Crc32(body), absl::kZeroPad8), body));
  EXPECT_TRUE(FailsWith(Start(/*overwrite=*/true), "a newer Regatta wrote"));
  EXPECT_THAT(OnDisk(), ElementsAre(1));
}

TEST_F(LaunchCheckpoints, TheLengthMayChangeButNotBelowWhatIsTrained) {
  ASSERT_OK(Start().status());
  Store(4);
  for (const uint32_t steps : {20, 4}) {
    Ddp().set_steps(steps);
    EXPECT_EQ(Start().value(), 4);
  }
  Ddp().set_epochs(9);
  EXPECT_TRUE(FailsWith(Start(), "a different job's checkpoint"));
  EXPECT_FALSE(opened->Peek(OrderFor(own)).has_value());
  Ddp().set_steps(3);
  EXPECT_TRUE(FailsWith(Start(), "has trained 4 steps, and this job has only 3"));
  temp.Write(checkpoints / "out/notes", "x");
  EXPECT_EQ(Start(/*overwrite=*/true).value(), 0);
  EXPECT_THAT(OnDisk(), IsEmpty());
  EXPECT_FALSE(Exists(checkpoints / "out"));

  Ddp().set_epochs(9);
  Store(4);
  Ddp().set_epochs(2);
  EXPECT_EQ(Start().value(), 4);
  Ddp().set_epochs(1);
  EXPECT_TRUE(FailsWith(Start(), "64 samples, and this job has only 32 in 1 epoch"));
}

TEST_F(LaunchCheckpoints, OverwritingGoesOnOnlyFromTheVerySameJob) {
  ASSERT_OK(Start().status());
  Store(4);
  EXPECT_EQ(Start(/*overwrite=*/true).value(), 4);
  Ddp().set_steps(Ddp().steps() + 1);
  EXPECT_EQ(Start(/*overwrite=*/true).value(), 0);
}

TEST_F(LaunchCheckpoints, TheBatchSizeMayChangeOnlyWithinOneJoinedBatch) {
  v1::JobSpec stored = own.job();
  SetBatch(8, 3);
  EXPECT_EQ(JobDifference(stored, own.job(), false), "");
  SetBatch(16, 2);
  EXPECT_THAT(JobDifference(stored, own.job(), false), HasSubstr("was 16 and is now 32"));
  SetBatch(16, 1);
  EXPECT_EQ(JobDifference(stored, own.job(), false), "");
  v1::JobSpec sites = own.job();
  for (v1::JobSpec* job : {&stored, &sites})
    job->mutable_data()->mutable_partition()->mutable_local();
  EXPECT_THAT(JobDifference(stored, sites, false), HasSubstr("batch_size: 8 -> 16"));
  stored = own.job();
  SetBatch(8, 2);
  for (v1::JobSpec* job : {&stored, own.mutable_job()}) job->mutable_strategy()->mutable_diloco();
  EXPECT_THAT(JobDifference(stored, own.job(), false), HasSubstr("batch_size: 16 -> 8"));
}

TEST_F(LaunchCheckpoints, ResultsBelongToAContinuationOnlyWhileTheirCheckpointsAreThere) {
  UseFixture("launch-v1-finished/out");
  const LaunchRecord finished = own;
  EXPECT_EQ(ClaimantOf(Order()).key, Manifest::Read(out).value().claimed_by);
  Ddp().set_steps(32);
  SetBatch(2, 2);
  ASSERT_OK(CheckpointFolder::CheckOwner(Order()));
  EXPECT_EQ(DefaultFolder(), "runs/finished");
  ASSERT_OK(ResultsFolder::Open(out, ClaimantOf(Order())).status());
  EXPECT_EQ(Start().value(), 16);
  ASSERT_OK(CheckpointFolder::CheckOwner(Order()));

  Ddp().set_steps(8);
  EXPECT_TRUE(FailsWith(CheckpointFolder::CheckOwner(Order()), "has trained 16 steps"));
  EXPECT_EQ(DefaultFolder(), "runs/finished-2");
  Ddp().set_steps(32);

  SetBatch(2, 1);
  EXPECT_TRUE(FailsWith(CheckpointFolder::CheckOwner(Order()), "joined batch"));
  EXPECT_EQ(DefaultFolder(), "runs/finished-2");

  opened.reset();
  Discard(checkpoints);
  SetBatch(4, 1);
  EXPECT_TRUE(FailsWith(CheckpointFolder::CheckOwner(Order()), "another job's results"));
  EXPECT_EQ(DefaultFolder(), "runs/finished-2");
  own = finished;
  ASSERT_OK(CheckpointFolder::CheckOwner(Order()));
}

TEST_F(LaunchCheckpoints, FoldersOfBothFormatsOpen) {
  const std::string log = TextOf(Path(FIXTURES) / "launch-v1/out/checkpoints" / kMetricsFile);
  for (const char* fixture : {"launch-v1/out", "launch-v2/out"}) {
    UseFixture(fixture);
    ASSERT_EQ(Start().value(), 2) << fixture;
    EXPECT_EQ(opened->latest().tracker().progress().samples(), 16);
    const std::vector<Json> lines = JsonLinesOf(MetricsOf(opened->latest()));
    ASSERT_EQ(lines.size(), 2);
    const Json first = Json::parse(log);
    for (const auto& [key, value] : first.items()) EXPECT_EQ(lines[0].at(key), value) << key;
    EXPECT_EQ(ReadLaunchRecord(checkpoints, 2).value().format(), 2);
  }
}

// The fixture stopped after steps 1 and 2, within the line that ends at step 4.
TEST_F(LaunchCheckpoints, AMigrationKeepsEveryCheckpointAndAllMetrics) {
  UseFixture("launch-v1-finished/out");
  ASSERT_EQ(Start().value(), 16);
  EXPECT_THAT(OnDisk(), ElementsAre(1, 2, 4, 12, 16));
  EXPECT_EQ(RoundOf(Best()), 12);
  const std::string metrics = MetricsOf(opened->latest());
  EXPECT_THAT(ColumnOf(metrics, "round"), ElementsAre(1, 2, 4, 8, 12, 16));
  EXPECT_THAT(ColumnOf(metrics, "samples"), ElementsAre(4, 4, 8, 16, 16, 16));
  const std::vector<Json> lines = JsonLinesOf(metrics);
  const std::vector<Json> before = JsonLinesOf(TextOf(out / kMetricsFile));
  for (size_t i = 1; i < before.size(); ++i) EXPECT_EQ(lines[i + 2], before[i]);
  EXPECT_EQ(lines[2]["eval"], before[0]["eval"]);
  EXPECT_EQ(lines[2]["ranges"].dump(), R"([{"begin":8,"end":16}])");
  const auto loss = [&](size_t i) { return lines[i]["train_loss"].get<double>(); };
  EXPECT_NEAR((loss(0) + loss(1) + (2 * loss(2))) / 4, before[0]["train_loss"].get<double>(),
              1e-12);
}

TEST_F(LaunchCheckpoints, AMigrationThatIsKilledAtAnyPointEndsTheSame) {
  const Path old = Path(FIXTURES) / "launch-v1-finished/out/checkpoints";
  UseFixture("launch-v1-finished/out");
  ASSERT_OK(Start().status());
  const std::string metrics = MetricsOf(opened->latest());
  // Each pass puts back one more record of format 1, oldest first.
  std::vector<Path> restored = {old / kMetricsFile};
  const auto restart = [&] {
    opened.reset();
    for (const Path& file : restored) temp.Write(checkpoints / file.filename(), TextOf(file));
    ASSERT_EQ(Start().value(), 16);
    EXPECT_EQ(MetricsOf(opened->latest()), metrics);
    EXPECT_FALSE(Exists(checkpoints / kMetricsFile));
    for (const LaunchRecord& record : ReadLaunchRecords(checkpoints)) EXPECT_EQ(record.format(), 2);
    EXPECT_THAT(OnDisk(), ElementsAre(1, 2, 4, 12, 16));
  };
  for (const auto& [round, path] : RoundFiles(old, "record")) {
    restart();
    restored.push_back(path);
  }
  restart();
  opened.reset();
  ASSERT_OK(Catalog::Open(checkpoints / kLaunchCatalog).value()->DropRoundsFrom(kLaunchJobId, 3));
  restart();
  opened.reset();
  temp.Write(checkpoints / kLaunchCatalog, "half a database");
  restart();
}

TEST_F(LaunchCheckpoints, AMigrationPassesOverWhatIsDamagedWithAWarning) {
  UseFixture("launch-v1-finished/out");
  Damage(RoundFile(checkpoints, 16, "record"));
  Damage(RoundFile(checkpoints, 12, "safetensors"));
  Discard(checkpoints / kMetricsFile);
  testing::internal::CaptureStderr();
  const absl::StatusOr<uint64_t> round = Start();
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::AllOf(HasSubstr("passing over round 16"), HasSubstr("passing over round 12"),
                             HasSubstr("metrics before round 12 are lost")));
  ASSERT_EQ(round.value(), 4);
  EXPECT_EQ(opened->latest().tracker().progress().best_eval().round(), 4);
  EXPECT_THAT(ColumnOf(MetricsOf(opened->latest()), "samples"), ElementsAre(4, 4, 8));
}

TEST_F(LaunchCheckpoints, AMigrationKeepsALossThatIsNotFinite) {
  UseFixture("launch-v1-finished/out");
  std::string log = TextOf(checkpoints / kMetricsFile);
  // Spaces keep the log as long as the records say.
  const std::string loss = "2.873326301574707";
  for (size_t at = log.find(loss); at != std::string::npos; at = log.find(loss))
    log.replace(at, loss.size(), "null" + std::string(loss.size() - 4, ' '));
  temp.Write(checkpoints / kMetricsFile, log);
  ASSERT_OK(Start().status());
  const Json line = JsonLinesOf(MetricsOf(opened->latest())).at(3);
  EXPECT_TRUE(line["eval"]["loss"].is_null());
  EXPECT_EQ(line, JsonLinesOf(log).at(1));
}

}  // namespace
}  // namespace regatta
