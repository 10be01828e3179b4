#include "worker/native/training/replayer.h"

#include "tests/support.h"
#include "worker/native/data/subset.h"
#include "worker/native/training/learner.h"
#include "worker/native/training/workload.h"

namespace regatta {
namespace {

// Its recordings do their work anew at each replay, and it counts them.
struct CountingGpu final : Gpu {
  struct Rerun final : Recording {
    Rerun(const CountingGpu& owner, std::function<void(const Interlude&)> recorded)
        : gpu(owner), work(std::move(recorded)) {}
    void Replay() override {
      ++gpu.replays;
      work([](const Action& action) { action(); });
    }
    bool LeavesRoom() const override { return gpu.room_for-- > 0; }

    const CountingGpu& gpu;
    std::function<void(const Interlude&)> work;
  };

  c10::Device Open(uint32_t /*index*/) const override { return c10::kCPU; }
  uint64_t PeakMemory(uint32_t /*index*/) const override { return 0; }
  const Operators& operators(bool /*tuned*/) const override { return AtenOperators(); }
  std::unique_ptr<Recording> Record(
      std::function<void(const Recording::Interlude&)> work) const override {
    ++recordings;
    return fits ? std::make_unique<Rerun>(*this, std::move(work)) : nullptr;
  }

  // How many times it says that there is room.
  mutable int room_for = 1000;
  bool fits = true;
  mutable int recordings = 0;
  mutable int replays = 0;
};

class Replaying : public testing::Test {
 protected:
  std::unique_ptr<Learner> Make(const Gpu* recorder) const {
    return std::make_unique<Learner>(job_, v1::Column(), Execution{.recorder = recorder},
                                     MakeModel({job_, workload_.summary, at::kCPU}).value());
  }

  // Steps on batches of those sizes, and expects the weights of a learner that replays nothing.
  void Train(const std::vector<size_t>& sizes) {
    for (const size_t size : sizes) {
      const Selection batch{workload_.data.train, std::span(order_).subspan(steps_, size), steps_};
      ++steps_;
      EXPECT_TRUE(replaying_->Step(batch).equal(plain_->Step(batch)));
    }
    for (size_t i = 0; i < plain_->parameters().size(); ++i)
      EXPECT_TRUE(replaying_->parameters()[i].equal(plain_->parameters()[i]));
  }

  CountingGpu gpu_;

 private:
  const v1::JobSpec job_ = JobWith({"batch_size=8", "micro_batch_size=3"});
  const Workload workload_ = LoadWorkload(job_, {}, 0, [] {}).value();
  const std::vector<uint32_t> order_ = FirstIndices(workload_.data.train.size());
  std::unique_ptr<Learner> replaying_ = Make(&gpu_);
  std::unique_ptr<Learner> plain_ = Make(nullptr);
  size_t steps_ = 0;
};

TEST_F(Replaying, TheThirdStepIsRecordedAndAShortBatchLeavesTheRecording) {
  Train({8, 8, 8, 8, 5, 8});
  EXPECT_EQ(gpu_.recordings, 1);
  EXPECT_EQ(gpu_.replays, 3);
}

TEST_F(Replaying, ARecordingMakesWayWhereBothWouldNotFit) {
  gpu_.room_for = 0;
  Train({8, 8, 8, 5, 8, 8, 8});
  EXPECT_EQ(gpu_.recordings, 2);
  EXPECT_EQ(gpu_.replays, 2);
}

TEST_F(Replaying, MemoryThatRunsShortBetweenMicroBatchesCostsNoGradient) {
  gpu_.room_for = 1;
  Train({8, 8, 8, 7, 7});
}

TEST_F(Replaying, WithoutMemoryToRecordInItTrainsAnywayAndDoesNotTryAgain) {
  gpu_.fits = false;
  Train({8, 8, 8, 8, 8, 8, 8});
  EXPECT_EQ(gpu_.recordings, 1);
}

TEST_F(Replaying, ASizeThatKeepsChangingIsSoonNotFollowed) {
  for (int turn = 0; turn < 10; ++turn) Train({8, 8, 8, 6, 6, 6});
  EXPECT_EQ(gpu_.recordings, 2);
}

}  // namespace
}  // namespace regatta
