#include "lighthouse/engine.h"

#include "common/base/random.h"

namespace regatta {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(50);

}  // namespace

LighthouseEngine::LighthouseEngine(absl::Duration heartbeat_timeout)
    : membership_(UniqueNumber(), heartbeat_timeout, MonotonicNow()),
      meshes_(membership_),
      ticker_([this] {
        while (!stopping_.Await(kTick)) {
          Update([](Membership& membership, Meshes& meshes, absl::Time now) {
            membership.Tick(now);
            meshes.DecideAll(now);
          });
        }
      }) {}

LighthouseEngine::~LighthouseEngine() {
  Stop();
  ticker_.join();
}

void LighthouseEngine::Settle(uint64_t seen, absl::Time now) {
  if (membership_.revision() != seen) {
    meshes_.DecideAll(now);
    view_changed_.notify_all();
  }
  for (const std::string& job_id : meshes_.TakeChanged()) {
    const auto [first, last] = listeners_.equal_range(job_id);
    for (auto listener = first; listener != last; ++listener) listener->second->notify_one();
  }
}

std::optional<v1::View> LighthouseEngine::AwaitView(uint64_t& seen, absl::Duration limit) {
  Lock lock(mu_);
  if (membership_.revision() == seen && !stopping_.raised()) lock.Wait(view_changed_, limit);
  if (stopping_.raised()) return std::nullopt;
  seen = membership_.revision();
  return membership_.View();
}

bool LighthouseEngine::AwaitMesh(const std::string& job_id, absl::Duration limit,
                                 const std::function<bool(Meshes&)>& done) {
  Lock lock(mu_);
  const absl::Time give_up = MonotonicNow() + limit;
  std::condition_variable signal;
  const auto listener = listeners_.emplace(job_id, &signal);
  bool reached = false;
  while (!(reached = done(meshes_)) && MonotonicNow() < give_up) {
    lock.Wait(signal, give_up - MonotonicNow());
  }
  listeners_.erase(listener);
  return reached;
}

void LighthouseEngine::Stop() {
  const Lock lock(mu_);
  stopping_.Raise();
  view_changed_.notify_all();
}

}  // namespace regatta
