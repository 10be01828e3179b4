#include "lighthouse/state.h"

#include "common/base/random.h"

namespace regatta {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(50);
// Keeps a proxy from closing a stream as idle.
constexpr absl::Duration kRepeatPeriod = absl::Seconds(10);

}  // namespace

LighthouseState::LighthouseState(absl::Duration heartbeat_timeout)
    : membership_(UniqueNumber(), heartbeat_timeout, MonotonicNow()),
      meshes_(membership_),
      ticker_([this] {
        while (!stopping_.Await(kTick)) {
          Update([](Membership& membership, Meshes& meshes, absl::Time now) {
            membership.Tick(now);
            meshes.Tick(now);
          });
        }
      }) {}

LighthouseState::~LighthouseState() {
  Stop();
  ticker_.join();
}

void LighthouseState::Settle(uint64_t seen, absl::Time now) {
  if (membership_.revision() != seen) {
    meshes_.FollowMembership(now);
    view_changed_.WakeAll();
  }
  for (const std::string& name : meshes_.TakeChanged()) {
    const auto [first, last] = listeners_.equal_range(name);
    for (auto listener = first; listener != last; ++listener) listener->second->WakeOne();
    for (auto term = audiences_.lower_bound({name, 0});
         term != audiences_.end() && term->first.first == name; ++term)
      Serve(term->second, /*idle=*/false);
  }
  if (now - repeated_ < kRepeatPeriod) return;
  repeated_ = now;
  for (auto& [key, audience] : audiences_) Serve(audience, /*idle=*/true);
}

void LighthouseState::Serve(Audience& audience, bool idle) {
  for (Subscriber* subscriber : audience.subscribers)
    subscriber->Serve(meshes_.StandingOf(subscriber->stream()), audience.feed,
                      membership_.timeout(), idle);
}

void LighthouseState::Subscribe(Subscriber& subscriber, const std::function<bool()>& change) {
  const Lock lock(mu_);
  if (!change()) return;
  const Meshes::Stream& stream = subscriber.stream();
  Audience& audience = audiences_[{stream.quorum, stream.term}];
  audience.subscribers.insert(&subscriber);
  subscriber.Serve(meshes_.StandingOf(stream), audience.feed, membership_.timeout(),
                   /*idle=*/false);
}

void LighthouseState::Unsubscribe(Subscriber& subscriber, const std::function<void()>& change) {
  const Lock lock(mu_);
  const Meshes::Stream& stream = subscriber.stream();
  if (const auto audience = audiences_.find({stream.quorum, stream.term});
      audience != audiences_.end()) {
    audience->second.subscribers.erase(&subscriber);
    if (audience->second.subscribers.empty()) audiences_.erase(audience);
  }
  change();
  const uint64_t seen = membership_.revision();
  const absl::Time now = MonotonicNow();
  meshes_.Disconnect(stream, now);
  Settle(seen, now);
}

std::optional<v1::View> LighthouseState::AwaitView(uint64_t& seen, absl::Duration limit) {
  Lock lock(mu_);
  if (membership_.revision() == seen && !stopping_.raised()) lock.Wait(view_changed_, limit);
  if (stopping_.raised()) return std::nullopt;
  seen = membership_.revision();
  return membership_.View();
}

bool LighthouseState::AwaitMesh(const std::string& name, absl::Duration limit,
                                const std::function<bool(Meshes&)>& done) {
  Lock lock(mu_);
  const absl::Time give_up = MonotonicNow() + limit;
  Condition signal;
  const auto listener = listeners_.emplace(name, &signal);
  bool reached = false;
  while (!(reached = done(meshes_)) && MonotonicNow() < give_up) {
    lock.Wait(signal, give_up - MonotonicNow());
  }
  listeners_.erase(listener);
  return reached;
}

void LighthouseState::Stop() {
  const Lock lock(mu_);
  stopping_.Raise();
  view_changed_.WakeAll();
}

}  // namespace regatta
