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

TEST(Storage, SomeoneElsesFolderIsRefused) {
  const TempFolder folder;
  const Path theirs = folder.Write("spool/mail", "x");
  EXPECT_TRUE(FailsWith(Store::Open(folder.path()), "no regatta.db"));
  EXPECT_TRUE(Exists(theirs));
}

}  // namespace
}  // namespace regatta
