#include "worker/daemon/job_files.h"

#include <gtest/gtest.h>

#include "tests/support.h"

namespace regatta {
namespace {

TEST(JobFiles, OnlyTheIncarnationThatSentAScriptsFilesRemovesThem) {
  const TempFolder folder;
  const Path written = folder.Write("outputs/job/report.txt", "the only copy");
  internal::TrainerConfig config;
  config.set_snapshot_path(folder / "snapshot");
  config.set_private_dir(folder / "private");
  config.set_outputs_dir(folder / "outputs");
  config.set_incarnation(7);
  const JobFiles files(config);

  v1::JobRelease release;
  release.set_job_id("job");
  release.set_everything(true);
  const auto send_and_release = [&] {
    folder.Write(Path("private/job") / kOutputsSentMarker, "");
    files.Release(release);
  };
  send_and_release();
  EXPECT_TRUE(Exists(written)) << "the coordinator has stored none";
  release.set_outputs_sender(6);
  send_and_release();
  EXPECT_TRUE(Exists(written)) << "an earlier or a later process under this id sent its own";
  release.set_outputs_sender(7);
  files.Release(release);
  EXPECT_TRUE(Exists(written)) << "a script has started since";
  send_and_release();
  EXPECT_FALSE(Exists(written));
}

}  // namespace
}  // namespace regatta
