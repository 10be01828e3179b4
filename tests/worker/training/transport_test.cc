#include "worker/native/collectives/transport.h"

#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include <future>
#include <map>

#include "absl/time/clock.h"
#include "common/base/sync.h"

namespace regatta {
namespace {

class SharedRendezvous final : public Rendezvous {
 public:
  absl::Status Set(const std::string& key, const std::string& value) override {
    const Lock lock(mu_);
    values_[key] = value;
    return absl::OkStatus();
  }
  absl::StatusOr<std::string> Get(const std::string& key) override {
    for (;; absl::SleepFor(absl::Milliseconds(1))) {
      const Lock lock(mu_);
      if (values_.contains(key)) return values_[key];
    }
  }
  void Cancel() override {}

 private:
  Mutex mu_;
  std::map<std::string, std::string> values_ ABSL_GUARDED_BY(mu_);
};

// This is how a rank that waits in NCCL learns of a dead peer.
TEST(GlooWatch, OutlastsTheTimeoutAndNoticesAClosedConnection) {
  constexpr absl::Duration kTimeout = absl::Seconds(2);
  const auto rendezvous = std::make_shared<SharedRendezvous>();
  const auto connect = [&](int rank) {
    return ConnectWithGloo({rank, 2, "127.0.0.1", kTimeout, rendezvous});
  };
  auto connecting = std::async(std::launch::async, connect, 1);
  const std::unique_ptr<Transport> own = connect(0);
  std::unique_ptr<Transport> peer = connecting.get();
  EXPECT_FALSE(own->LostPeer() || peer->LostPeer());
  absl::SleepFor(kTimeout * 1.25);

  const at::Tensor values = at::ones({3});
  auto theirs =
      std::async(std::launch::async, [&] { peer->AllReduce(at::ones({3}), Reduction::kSum); });
  own->AllReduce(values, Reduction::kSum);
  theirs.get();
  EXPECT_EQ(values.sum().item<int>(), 6);
  EXPECT_FALSE(own->LostPeer());

  peer.reset();
  for (int i = 0; i < 6000 && !own->LostPeer(); ++i) absl::SleepFor(absl::Milliseconds(10));
  EXPECT_TRUE(own->LostPeer());
}

}  // namespace
}  // namespace regatta
