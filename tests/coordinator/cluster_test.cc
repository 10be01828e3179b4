// Stories that the seeded simulation reaches seldom or does not judge.
#include "coordinator/core/cluster.h"
#include "common/job/traits.h"
#include "coordinator/core/next_tasks.h"
#include "tests/support.h"

namespace regatta {
namespace {

using testing::HasSubstr;

v1::WorkerInfo WorkerOn(const std::string& id, const std::string& gpu) {
  v1::WorkerInfo info;
  info.set_id(id);
  info.set_incarnation(UniqueNumber());
  info.mutable_device()->set_kind("cuda");
  info.mutable_device()->set_name(gpu);
  for (const std::string& capability : KnownCapabilities()) info.add_capabilities(capability);
  return info;
}

TEST(Placement, PatternsMatchWholeWords) {
  const v1::Device a100 = WorkerOn("w", "NVIDIA A100-SXM4-40GB").device();
  for (const char* pattern : {"A100", "a100 sxm4", "40GB", "cuda"})
    EXPECT_TRUE(DeviceMatches(pattern, a100));
  for (const char* pattern : {"A10", "100", "cpu", "A100 40GB"})
    EXPECT_FALSE(DeviceMatches(pattern, a100));
}

TEST(Placement, AWorkerThatFitsAnywhereLeavesTheOneSlotThatAnotherFits) {
  const v1::JobSpec spec = JobWith({R"(workers.devices=["cuda", "H100", "T4"])"});
  const v1::WorkerInfo h100 = WorkerOn("a", "NVIDIA H100");
  const v1::WorkerInfo t4 = WorkerOn("b", "Tesla T4");
  const v1::WorkerInfo a10g = WorkerOn("c", "NVIDIA A10G");
  const std::map<uint32_t, const v1::WorkerInfo*> expected = {{0, &a10g}, {1, &h100}, {2, &t4}};
  EXPECT_EQ(Match({Plan(spec), {}, {}}, {0, 1, 2}, {&h100, &t4, &a10g}), expected);
}

class DataFolders : public testing::Test {
 protected:
  DataFolders() {
    reader.add_capabilities("data_dir");
    spec.mutable_data()->mutable_csv()->set_path("boats.csv");
  }

  bool Seats(const Standing& standing, const Workers& connected) const {
    return !WorthSeating({Plan(spec), {}, {}}, standing, {&other}, connected).empty();
  }

  v1::JobSpec spec = JobWith({});
  v1::WorkerInfo reader = WorkerOn("reader", "Tesla T4");
  v1::WorkerInfo other = WorkerOn("other", "Tesla T4");
};

TEST_F(DataFolders, AWorkerWithoutOneIsSeatedOnlyToFailAJobThatHasNotBegun) {
  EXPECT_TRUE(Seats({}, {&other}));
  EXPECT_FALSE(Seats({}, {&other, &reader}));
  EXPECT_TRUE(Seats({.least_workers = 2}, {&other, &reader}));
  EXPECT_FALSE(Seats({.begun = true}, {&other}));
  EXPECT_FALSE(Seats({.begun = true, .staffed = true}, {&other, &reader}));
}

TEST_F(DataFolders, ADatasetThatMayBeOnAHubIsTriedWhereThatCannotFailTheJobNeedlessly) {
  spec.mutable_data()->mutable_dataset()->set_path("org/corpus");
  spec.mutable_workers()->set_count(2);
  EXPECT_TRUE(Seats({.begun = true, .staffed = true}, {&other, &reader}));
  EXPECT_TRUE(Seats({.begun = true}, {&other}));
  EXPECT_FALSE(Seats({.begun = true}, {&other, &reader}));
  EXPECT_FALSE(Seats({.staffed = true}, {&other, &reader}));

  v1::WorkerInfo second = reader;
  second.set_id("second");
  EXPECT_FALSE(Seats({.begun = true, .staffed = true}, {&other, &reader, &second}));
}

TEST_F(DataFolders, ADatasetThatIsPlainlyAFileWaitsForOne) {
  for (const char* path : {"chats.jsonl", "texts/Part.Parquet", "corpora/news/2020"}) {
    spec.mutable_data()->mutable_dataset()->set_path(path);
    EXPECT_FALSE(Seats({.begun = true}, {&other})) << path;
  }
}

TEST_F(DataFolders, TheLackOfOneIsNamedOnlyIfNothingElseIsInTheWay) {
  EXPECT_EQ(ExplainShortage({Plan(spec), {}, {}}, {0}, {&other}),
            "slot 0 needs a worker; other was not started with --data-dir");
  EXPECT_EQ(ExplainShortage({Plan(spec), {"reader"}, {}}, {0}, {&other}),
            "slot 0 needs worker reader; other has another id");
}

TEST(NextRound, ASingleJobInStepsCommitsEachEpochAndWhereItsSchedulesAsk) {
  const auto rounds = [](const std::string& schedule) {
    const v1::JobSpec spec = JobWith({"strategy.single.steps=25", "batch_size=10", schedule});
    Progress progress;
    progress.mutable_data()->set_train_samples(95);
    std::vector<uint64_t> all;
    while (progress.round() < 25)
      progress.set_round(all.emplace_back(NextRound(Plan(spec), progress)));
    return all;
  };
  EXPECT_THAT(rounds("checkpoint.keep=1"), testing::ElementsAre(10, 20, 25));
  EXPECT_THAT(rounds("evaluation.every_rounds=8"), testing::ElementsAre(8, 16, 24, 25));
}

// A cluster with a perfect lighthouse and an instant disk.
class ClusterTest : public testing::Test {
 protected:
  void Submit(const std::string& id, const std::vector<std::string>& settings) {
    JobRecord record;
    record.set_id(id);
    record.set_state(v1::JOB_STATE_QUEUED);
    *record.mutable_spec() = JobWith(settings);
    cluster.AddJob(record, std::nullopt);
    Settle();
  }

  void Join(const std::string& id) {
    workers[id] = WorkerOn(id, "Tesla T4");
    Reconnect(id);
  }

  void Reconnect(const std::string& id) {
    v1::AttendRequest request;
    *request.mutable_worker() = workers[id];
    ASSERT_OK(cluster.Attach(request));
    Settle();
  }

  void Kill(const std::string& id) {
    cluster.Detach(workers.extract(id).mapped().incarnation(), At(now));
    Settle();
  }

  void Pass(int seconds) {
    for (int i = 0; i < seconds; ++i, ++now) Settle();
  }

  v1::Quorum MeshQuorum() {
    const JobRecord& record = cluster.FindJob("job").value()->record();
    v1::Quorum quorum;
    quorum.set_job_id("job");
    quorum.set_formed(true);
    quorum.set_term(term);
    quorum.set_generation(record.generation());
    if (!record.generation_ids().empty())
      quorum.set_generation_id(*record.generation_ids().rbegin());
    return quorum;
  }

  void Settle() {
    for (int pass = 0; pass < 4; ++pass) {
      v1::View view;
      view.set_incarnation(1);
      view.mutable_heartbeat_timeout()->set_seconds(5);
      for (const auto& [id, info] : workers) {
        v1::Member& member = *view.add_members();
        member.set_id(id);
        member.set_incarnation(info.incarnation());
        member.set_phase("training");
        member.set_progress(progress[id]);
        *member.mutable_claim() = claims[id];
      }
      if (term > 0) *view.add_quorums() = MeshQuorum();
      cluster.OnView(view);
      const Cluster::Effects effects = cluster.Settle(At(now));
      for (const auto& [id, info] : workers) {
        if (cluster.IdOf(info.incarnation()).empty()) continue;
        const v1::Assignment assignment =
            cluster.AssignmentOf(info.incarnation()).value_or(v1::Assignment());
        claims[id].set_job_id(assignment.job_id());
        claims[id].set_generation(assignment.generation());
      }
      for (const DiskOp& op : effects.disk_ops) {
        if (const auto* commit = std::get_if<Commit>(&op.action)) {
          stored[op.job_id] = commit->progress;
          metrics = commit->metrics;
        }
        if (const auto* save = std::get_if<SaveEvaluation>(&op.action))
          stored[op.job_id] = save->progress;
        if (const auto* save = std::get_if<SaveOutputs>(&op.action))
          stored[op.job_id] = save->progress;
        cluster.OnDiskDone(op, stored[op.job_id], At(now));
      }
    }
  }

  v1::Assignment AssignmentOf(const std::string& id) {
    return cluster.AssignmentOf(workers.at(id).incarnation()).value();
  }

  void Finish(const std::string& id) {
    const v1::Task task = AssignmentOf(id).task();
    v1::TaskResult result;
    *result.mutable_ref() = task.ref();
    result.set_samples(10);
    result.mutable_data()->set_train_samples(10);
    const bool bare = task.has_describe() || (task.has_finish() && !task.finish().main());
    const Upload upload = bare ? nullptr : std::make_shared<std::string>();
    ASSERT_OK(cluster.FindJob(task.ref().job_id()).value()->Accept(result, upload, At(now)));
    Settle();
  }

  void Fail(const std::string& id, bool permanent = false, bool transient = false) {
    v1::ReportRequest report;
    report.set_incarnation(workers.at(id).incarnation());
    *report.mutable_failure()->mutable_ref() = AssignmentOf(id).task().ref();
    report.mutable_failure()->set_error("broken");
    report.mutable_failure()->set_permanent(permanent);
    report.mutable_failure()->set_transient(transient);
    cluster.OnReport(report);
    Settle();
  }

  // Brings a job to its first round on workers a, b, ...
  void Begin(int count, std::vector<std::string> settings) {
    settings.insert(settings.end(),
                    {absl::StrCat("workers.count=", count), "strategy.fedavg.rounds=9"});
    for (int i = 0; i < count; ++i) Join(std::string(1, static_cast<char>('a' + i)));
    Submit("job", settings);
    for (const auto& [id, info] : workers) Finish(id);
    Finish("a");
  }

  v1::JobStatus Status(const std::string& id = "job") {
    return cluster.GetJob(id, At(now))->status();
  }

  Cluster cluster{1};
  // By worker: how far its task has got.
  std::map<std::string, double> progress;
  std::map<std::string, v1::JobClaim> claims;
  double now = 0;
  // Of the quorum of "job". Zero if it has none.
  uint64_t term = 0;
  std::map<std::string, v1::WorkerInfo> workers;
  std::map<std::string, std::optional<Progress>> stored;
  v1::RoundMetrics metrics;
};

TEST_F(ClusterTest, ABrokenWorkerIsDroppedAndTheJobGoesOn) {
  Begin(2, {});
  Fail("b");
  Fail("b");
  EXPECT_FALSE(AssignmentOf("b").has_task()) << "the last try is for another worker";
  Pass(3);
  Finish("a");
  Finish("a");
  EXPECT_EQ(Status().round(), 1);
  Fail("b");
  EXPECT_EQ(Status().state(), v1::JOB_STATE_RUNNING);
  EXPECT_EQ(AssignmentOf("b").job_id(), "");
}

TEST_F(ClusterTest, AShardThatFailsEverywhereFailsTheJobAtTheThirdTry) {
  Begin(2, {});
  Finish("a");
  Fail("b");
  Fail("b");
  Fail("a");
  EXPECT_EQ(Status().reason(), "three tries failed, the last on worker a: broken");
}

TEST_F(ClusterTest, AJobThatKeepsKillingItsWorkerFails) {
  Begin(1, {});
  for (int death = 0; death < 10; ++death) {
    ASSERT_EQ(Status().state(), v1::JOB_STATE_RUNNING);
    Kill("a");
    Join("a");
  }
  EXPECT_THAT(Status().reason(), HasSubstr("10 workers in a row were lost"));
}

TEST_F(ClusterTest, AWorkerThatFlapsFailsNoJobThatIsAdvancing) {
  Begin(2, {"data.partition.local={}", "workers.min=1"});
  for (int death = 1; death <= 40; ++death) {
    Kill("b");
    Join("b");
    progress["a"] = death / 100.0;
    Settle();
  }
  EXPECT_EQ(Status().state(), v1::JOB_STATE_RUNNING);
}

TEST_F(ClusterTest, AWorkerThatWasOnlyCutOffIsNoLoss) {
  Begin(1, {});
  for (int outage = 0; outage < 20; ++outage) {
    cluster.Detach(workers["a"].incarnation(), At(now));
    Pass(7);
    Reconnect("a");
    ASSERT_EQ(Status().state(), v1::JOB_STATE_RUNNING);
  }
}

TEST_F(ClusterTest, AShortageIsWaitedOutWithGrowingPausesAndThenCounts) {
  Begin(1, {});
  for (const int rest : {1, 2, 4, 8, 16}) {
    Fail("a", /*permanent=*/false, /*transient=*/true);
    Pass(rest);
    EXPECT_FALSE(AssignmentOf("a").has_task());
    EXPECT_THAT(Status().waiting_for(), HasSubstr("tried again"));
    Pass(1);
    ASSERT_TRUE(AssignmentOf("a").has_task());
  }
  for (int strike = 0; strike < 3; ++strike) {
    Fail("a", /*permanent=*/false, /*transient=*/true);
    Pass(3);
  }
  EXPECT_THAT(Status().reason(), HasSubstr("three tries failed"));
}

TEST_F(ClusterTest, OnlyAJobThatWasDeletedIsReleasedAndNoneThatIsMerelyUnknown) {
  Begin(1, {});
  EXPECT_TRUE(cluster.Releases("a", {"job", "unknown"}).empty());
  ASSERT_OK(cluster.FindJob("job").value()->Cancel("ada"));
  EXPECT_TRUE(cluster.Releases("a", {"job"}).empty()) << "it can still be resumed";
  ASSERT_OK(cluster.Delete("job"));
  const std::vector<v1::JobRelease> releases = cluster.Releases("a", {"job", "unknown"});
  ASSERT_EQ(releases.size(), 1);
  EXPECT_TRUE(releases[0].everything());
}

TEST_F(ClusterTest, OnlyTheWorkerWhoseFilesWereStoredMayRemoveThem) {
  Begin(2, {R"(model={"script": {"path": "train.py"}})", "data={}", "workers.min=1"});
  for (int round = 0; round < 9; ++round) {
    Finish("a");
    Finish("b");
  }
  ASSERT_TRUE(AssignmentOf("a").task().finish().main());
  Kill("a");
  Finish("b");
  ASSERT_TRUE(AssignmentOf("b").task().finish().main());
  Finish("b");
  ASSERT_EQ(Status().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(cluster.Releases("b", {"job"}).at(0).outputs_sender(), workers["b"].incarnation());
}

TEST_F(ClusterTest, AMainWorkerThatSendsNoFilesMayRemoveNone) {
  Begin(1, {R"(model={"script": {"path": "train.py"}})", "data={}"});
  for (int round = 0; round < 9; ++round) Finish("a");
  const v1::Task task = AssignmentOf("a").task();
  ASSERT_TRUE(task.finish().main());
  v1::TaskResult result;
  *result.mutable_ref() = task.ref();
  ASSERT_OK(cluster.FindJob("job").value()->Accept(result, /*upload=*/nullptr, At(now)));
  Settle();
  EXPECT_FALSE(cluster.Releases("a", {"job"}).at(0).has_outputs_sender());
}

TEST_F(ClusterTest, BadDataOnAWorkerThatCannotBeReplacedFailsTheJob) {
  Begin(2, {"data.partition.local={}"});
  Kill("b");
  Join("b");
  Fail("b", /*permanent=*/true);
  EXPECT_EQ(Status().reason(), "worker b: broken");
}

TEST_F(ClusterTest, ALostShardWaitsBrieflyForItsWorkerAndSaysSo) {
  Begin(2, {});
  Pass(8);
  Finish("a");
  Kill("b");
  Pass(3);
  EXPECT_THAT(Status().waiting_for(), HasSubstr("a lost worker to come back"));
  Pass(2);
  EXPECT_EQ(AssignmentOf("a").task().train().shard(), 1);
}

TEST_F(ClusterTest, ASelectedLocalShardThatAnotherStoodInForIsReported) {
  Begin(2, {"data.partition.local={}", "workers.min=1", "strategy.fedavg.fraction=0.5"});
  const bool first_selected = AssignmentOf("a").has_task();
  Kill(first_selected ? "a" : "b");
  Finish(first_selected ? "b" : "a");
  EXPECT_THAT(metrics.omitted_shards(), testing::ElementsAre(first_selected ? 0 : 1));
}

TEST_F(ClusterTest, TwoJobsThatEachHoldTooFewWorkersDoNotWaitForEver) {
  for (const char* id : {"a", "b", "c", "d"}) Join(id);
  for (const char* id : {"one", "two"}) Submit(id, {"workers.count=2", "workers.min=2"});
  Kill("b");
  Kill("d");
  Pass(29);
  EXPECT_EQ(AssignmentOf("c").job_id(), "two");
  Pass(3);
  EXPECT_EQ(AssignmentOf("c").job_id(), "one");
  EXPECT_EQ(Status("two").state(), v1::JOB_STATE_QUEUED);
}

TEST_F(ClusterTest, AWorkerEvictedWhileCutOffHearsOfItWhenItReturns) {
  Begin(2, {});
  ASSERT_OK(cluster.Dismiss("b", /*at_once=*/true, "ada"));
  cluster.Detach(workers["b"].incarnation(), At(now));
  Pass(20);
  Reconnect("b");
  EXPECT_TRUE(AssignmentOf("b").dismissed());
}

// A script under ddp, on the replicas a and b.
class MeshScriptTest : public ClusterTest {
 protected:
  void SetUp() override {
    Join("a");
    Join("b");
    Submit("job", {R"(model={"script": {"path": "train.py"}})", "data={}", "workers.count=2",
                   "strategy.ddp.steps=5"});
    term = 1;
    for (const char* id : {"a", "b", "a"}) Finish(id);
    ASSERT_TRUE(AssignmentOf("b").task().has_replicate());
  }

  Job& TheJob() { return *cluster.FindJob("job").value(); }

  // Of replica a, with one line that has no samples.
  v1::RecordRequest ReportOf(uint64_t round, bool evaluated = true) {
    v1::RecordRequest request;
    *request.mutable_ref() = AssignmentOf("a").task().ref();
    request.add_metrics()->set_round(round);
    v1::MeshProgress& report = *request.mutable_progress();
    report.mutable_version()->set_generation(request.ref().generation());
    report.mutable_version()->set_commits(2 * round + (evaluated ? 1 : 0));
    report.set_round(round);
    report.set_evaluation_due(!evaluated);
    if (evaluated) (*report.mutable_eval()->mutable_metrics())["f1"] = 0.5;
    return request;
  }

  absl::Status Checkpoint(const v1::RecordRequest& request) {
    return TheJob().Record(request, std::make_shared<std::string>(), At(now));
  }
};

TEST_F(MeshScriptTest, TheScriptsRunToTheirEndWhileTheMeshFallsApart) {
  const uint64_t generation = Status().generation();
  ASSERT_OK(Checkpoint(ReportOf(5)));
  ++term;
  Settle();
  EXPECT_TRUE(AssignmentOf("a").task().finish().main());
  EXPECT_EQ(AssignmentOf("b").task().eval_metrics().at("f1"), 0.5);
  ++term;
  Kill("a");
  Finish("b");
  ASSERT_TRUE(AssignmentOf("b").task().finish().main());
  Finish("b");
  EXPECT_EQ(Status().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(Status().generation(), generation);
}

TEST_F(MeshScriptTest, TheScriptsEndOnlyOnceTheLastCheckpointIsEvaluated) {
  ASSERT_OK(Checkpoint(ReportOf(5, /*evaluated=*/false)));
  Settle();
  ASSERT_TRUE(AssignmentOf("a").task().has_replicate());
  ASSERT_OK(TheJob().Record(ReportOf(5), /*upload=*/nullptr, At(now)));
  Settle();
  EXPECT_TRUE(AssignmentOf("a").task().has_finish());
}

TEST_F(MeshScriptTest, AScriptThatStopsEndsTheJobAtThatRound) {
  v1::RecordRequest request = ReportOf(2);
  request.mutable_progress()->set_stopped(true);
  request.mutable_progress()->set_short_steps(1);
  ASSERT_OK(Checkpoint(request));
  Settle();
  Finish("a");
  Finish("b");
  EXPECT_EQ(Status().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(Status().total_rounds(), 2);
  EXPECT_EQ(Status().short_steps(), 1);
}

TEST_F(MeshScriptTest, APauseWhileFinishingWaitsForNoReplica) {
  ASSERT_OK(Checkpoint(ReportOf(5)));
  Settle();
  ASSERT_OK(TheJob().Pause("ada"));
  EXPECT_EQ(Status().state(), v1::JOB_STATE_PAUSED);
}

TEST_F(MeshScriptTest, OneWorkerFinishesAfterTheCoordinatorRestarts) {
  ASSERT_OK(Checkpoint(ReportOf(5)));
  Settle();
  const JobRecord record = TheJob().record();
  cluster = Cluster(2);
  cluster.AddJob(record, stored["job"]);
  term = 0;
  workers.erase("a");
  Reconnect("b");
  Finish("b");
  ASSERT_TRUE(AssignmentOf("b").task().finish().main());
  Finish("b");
  EXPECT_EQ(Status().state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(MeshScriptTest, AReportWithAnOverlongFigureNameIsRefused) {
  v1::RecordRequest request = ReportOf(1);
  (*request.mutable_progress()->mutable_train_metrics())[std::string(65, 'x')] = 1;
  EXPECT_THAT(Checkpoint(request).message(), HasSubstr("its figures are impossible"));
  EXPECT_EQ(Status().round(), 0);
}

}  // namespace
}  // namespace regatta
