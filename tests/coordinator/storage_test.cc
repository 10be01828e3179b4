#include "common/job/traits.h"
#include "coordinator/storage/store.h"
#include "storage/catalog.h"
#include "tests/support.h"

namespace regatta {
namespace {

JobRecord Record(const std::string& id) {
  JobRecord record;
  record.set_id(id);
  return record;
}

TEST(Storage, AFloodOfOutputIsBoundedAndPushesNoEventOut) {
  const TempFolder folder;
  const std::unique_ptr<Catalog> catalog = Catalog::Open(folder / "db").value();
  ASSERT_OK(catalog->InsertJob(Record("job")));
  std::vector<v1::LogEntry> entries(10101);
  for (v1::LogEntry& entry : entries) entry.set_kind(kOutputKind);
  entries[0].set_kind("running");
  ASSERT_OK(catalog->AppendLog("job", entries));
  v1::ReadLogRequest request;
  request.set_job_id("job");
  const v1::ReadLogResponse page = catalog->ReadLog(request).value();
  EXPECT_EQ(page.entries(0).kind(), "running");
  EXPECT_EQ(page.entries(1).sequence(), 102);
}

TEST(Storage, ARestartClearsTheSpoolAndLeavesWhatItDoesNotKnow) {
  const TempFolder folder;
  ASSERT_OK(Store::Open(folder.path()).value()->CreateJob(Record("job"), std::nullopt).status());
  const Path upload = folder.Write("spool/7", "x");
  const Path unnamed = folder.Write("jobs/job/round-000001.safetensors", "x");
  const Path unknown = folder.Write("jobs/other/round-000001.safetensors", "x");
  ASSERT_OK(Store::Open(folder.path()).status());
  EXPECT_FALSE(Exists(upload));
  EXPECT_TRUE(Exists(unnamed));
  EXPECT_TRUE(Exists(unknown));
}

TEST(Storage, ARestartFinishesTheRemovalsThatAKillCutShort) {
  const TempFolder folder;
  std::unique_ptr<Store> store = Store::Open(folder.path()).value();
  JobRecord record = Record("job");
  record.mutable_spec()->mutable_checkpoint()->set_keep(1);
  ASSERT_OK(store->CreateJob(record, std::nullopt).status());
  for (const uint64_t round : {1, 2, 3}) {
    Progress progress;
    progress.set_round(round);
    progress.set_checkpoint_round(round);
    folder.Write(store->RoundPath("job", round), "x");
    ASSERT_OK(store->catalog().AddRound("job", progress, {}, {}));
  }
  ASSERT_OK(store->catalog().ForgetTensors("job", 1));
  ASSERT_OK(store->CreateJob(Record("deleted"), std::nullopt).status());
  ASSERT_OK(store->catalog().DeleteJob("deleted"));
  store.reset();
  store = Store::Open(folder.path()).value();
  EXPECT_THAT(EntriesOf(folder / "jobs"), testing::ElementsAre(folder / "jobs/job"));
  EXPECT_THAT(EntriesOf(folder / "jobs/job"), testing::ElementsAre(store->RoundPath("job", 3)));
}

TEST(Storage, AnUnlistedFileIsSetAsideBeforeItsRoundGetsARow) {
  const TempFolder folder;
  const std::unique_ptr<Catalog> catalog = Catalog::Open(folder / "db").value();
  ASSERT_OK(catalog->InsertJob(Record("job")));
  const CheckpointStore rounds(*catalog, "job", folder.path());
  for (const uint64_t round : {1, 2}) folder.Write(rounds.PathOf(round), "unlisted");
  Progress progress;
  progress.set_round(2);
  std::vector<v1::RoundMetrics> earlier(1);
  earlier[0].set_round(1);
  ASSERT_OK(rounds.Add(folder.Write("fresh", "x"), progress, {}, earlier, 1).status());
  rounds.FinishPruning(1);
  for (const uint64_t round : {1, 2})
    EXPECT_EQ(ReadWholeFile(rounds.PathOf(round).string() + ".unlisted-1", 100).value(),
              "unlisted");
}

TEST(Storage, SomeoneElsesFolderIsRefused) {
  const TempFolder folder;
  const Path theirs = folder.Write("spool/mail", "x");
  EXPECT_TRUE(FailsWith(Store::Open(folder.path()), "no regatta.db"));
  EXPECT_TRUE(Exists(theirs));
}

}  // namespace
}  // namespace regatta
