#include "engine/hub/snapshot_file.h"

#include <gtest/gtest.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <array>

#include "tests/support.h"

namespace regatta {
namespace {

absl::Status SaveText(SnapshotFile& snapshot, std::string_view text) {
  TensorViews tensors;
  tensors.AddBytes("text", v1::TENSOR_ROLE_PARAMETER, text);
  return snapshot.Save(tensors.layout, tensors.Source(), absl::InfinitePast());
}

// The names that were removed from a watched folder.
std::vector<std::string> RemovedNames(const Descriptor& watch) {
  alignas(inotify_event) std::array<char, 4096> buffer{};
  const ssize_t size = read(watch.get(), buffer.data(), buffer.size());
  std::vector<std::string> names;
  for (ssize_t at = 0; at < size;) {
    const auto* event = reinterpret_cast<const inotify_event*>(&buffer[at]);
    names.emplace_back(event->name);
    at += static_cast<ssize_t>(sizeof *event + event->len);
  }
  return names;
}

TEST(SnapshotFile, AKillWhileItIsReplacedFindsTheOldOneOrTheNew) {
  const TempFolder folder;
  SnapshotFile snapshot(folder / "snapshot", "task", /*bytes=*/3);
  ASSERT_OK(SaveText(snapshot, "old"));
  const Descriptor watch(inotify_init1(IN_NONBLOCK));
  ASSERT_GE(inotify_add_watch(watch.get(), folder.path().c_str(), IN_DELETE), 0);
  ASSERT_OK(SaveText(snapshot, "new"));

  EXPECT_THAT(RemovedNames(watch), testing::Not(testing::Contains("snapshot")));
  EXPECT_THAT(snapshot.Load().value_or(HostTensors()).values, testing::ElementsAre("new"));
  EXPECT_THAT(EntriesOf(folder.path()), testing::ElementsAre(folder / "snapshot"));
}

}  // namespace
}  // namespace regatta
