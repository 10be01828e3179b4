#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "common/base/random.h"
#include "common/job/job_file.h"
#include "worker/host/failures.h"
#include "worker/host/script_data.h"
#include "worker/host/script_link.h"

namespace regatta {
namespace {

std::vector<uint32_t> Unpacked(const std::string& bytes) {
  std::vector<uint32_t> indices(bytes.size() / sizeof(uint32_t));
  std::memcpy(indices.data(), bytes.data(), bytes.size());
  return indices;
}

TEST(ScriptData, AStoredJobKeepsTheSplitThatItBeganWith) {
  const v1::JobSpec job = ParseJob(R"({"seed": 5, "model": {"external": {"name": "net"}},
      "strategy": {"fedavg": {}}, "batch_size": 16, "evaluation": {"max_batches": 2}})")
                              .value();
  internal::Declaration declared;
  *declared.mutable_layout() = ToProto(Layout{{"weight", DType::kF32, {1}}});
  declared.set_samples(200);
  const ScriptData data = ScriptData::Accept(Plan(job), /*format=*/0, declared, 10).value();

  std::vector<uint32_t> held = FirstIndices(200);
  Random(5, Stream::kHoldout, {}).Shuffle(held);
  held.resize(40);
  std::ranges::sort(held);
  EXPECT_EQ(data.summary().format(), 0);
  EXPECT_EQ(Unpacked(data.Selection().test()), held);
  held.resize(32);
  EXPECT_EQ(Unpacked(data.TestBatches(0, 1000).batches(0).indices()), held);
}

TEST(ScriptLink, RefusesBytesThatAreNoCallAndNoticesTheEnd) {
  for (const auto& [bytes, code] :
       {std::pair(std::string("hello\n"), absl::StatusCode::kDataLoss),
        std::pair(std::string("\2\0\0\0\xff\xff", 6), absl::StatusCode::kDataLoss),
        std::pair(std::string("\7\0\0\0a", 5), absl::StatusCode::kUnavailable)}) {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    const Descriptor ours(ends[0]);
    ASSERT_EQ(write(Descriptor(ends[1]).get(), bytes.data(), bytes.size()), bytes.size());
    ScriptLink link(ours.get(), [](bool) { return absl::DeadlineExceededError("it waits"); });
    EXPECT_EQ(link.Receive().status().code(), code);
  }
}

TEST(ScriptFailures, AStallIsPlacedInTheUsersOwnCode) {
  EXPECT_EQ(PlaceInStack({"Stack (most recent call first):",
                          R"(  File "/env/lib/python3.12/queue.py", line 171 in get)",
                          R"(  File "/src/regatta/_loop/steps.py", line 9 in events)",
                          R"(  File "/home/ada lovelace/train.py", line 12 in main)"}),
            ", in main at train.py:12");
  EXPECT_EQ(PlaceInStack({R"(  File "cut)"}), "");
}

}  // namespace
}  // namespace regatta
