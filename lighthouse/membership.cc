#include "lighthouse/membership.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr size_t kMaxMembers = 100000;
constexpr size_t kMaxMemberBytes = 1024;

bool SameClaim(const v1::JobClaim& a, const v1::JobClaim& b) {
  return a.job_id() == b.job_id() && a.generation() == b.generation() &&
         a.generation_id() == b.generation_id() && a.key() == b.key();
}

}  // namespace

absl::Duration HeartbeatPeriod(absl::Duration timeout, size_t members) {
  constexpr int kBeatsPerTimeout = 5;
  // The longest is well within the time after which a proxy closes an idle stream.
  return std::min(timeout / kBeatsPerTimeout, std::clamp(absl::Milliseconds(10) * members,
                                                         absl::Seconds(1), absl::Seconds(15)));
}

std::string QuorumName(std::string_view job_id, std::string_view key) {
  // The length prefix keeps one job's id from passing for another job's id and key digest.
  return absl::StrCat(job_id.size(), "/", job_id, KeyDigest(key));
}

Membership::Membership(uint64_t incarnation, absl::Duration timeout, absl::Time now)
    : incarnation_(incarnation), timeout_(timeout), started_(now) {
  NoticePause(now);
}

absl::Status Membership::Heartbeat(const v1::Member& member, uint64_t stream, absl::Time now) {
  NoticePause(now);
  RETURN_IF_ERROR(CheckId(member.id()));
  if (member.incarnation() == 0 || member.ByteSizeLong() > kMaxMemberBytes) {
    return absl::InvalidArgumentError("a heartbeat needs an incarnation, and at most 1 KiB.");
  }
  if (entries_.size() >= kMaxMembers && !entries_.contains(member.id())) {
    return absl::ResourceExhaustedError(
        absl::StrCat("this lighthouse has its limit of ", kMaxMembers, " members."));
  }
  const auto [position, is_new] = entries_.try_emplace(member.id());
  Entry& entry = position->second;
  if (!is_new && entry.member.incarnation() != member.incarnation()) {
    return absl::AlreadyExistsError(absl::StrCat("another worker is alive under the id ",
                                                 member.id(), ". Give this one its own --id."));
  }
  if (stream < entry.stream) return absl::OkStatus();  // Overtaken by a newer connection.
  if (is_new || !SameClaim(entry.member.claim(), member.claim())) {
    ++revision_;
    Release(entry.member, "left");
    Claim(member);
  }
  entry = {member, stream, now};
  return absl::OkStatus();
}

void Membership::Disconnect(const std::string& id, uint64_t stream, absl::Time now) {
  NoticePause(now);
  const auto entry = entries_.find(id);
  if (entry != entries_.end() && entry->second.stream == stream && now >= lenient_until_) {
    Remove(entry, "closed its connection");
  }
}

void Membership::Tick(absl::Time now) {
  NoticePause(now);
  if (!settled_ && now - started_ >= timeout_) {
    settled_ = true;
    ++revision_;
  }
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    entry = now - entry->second.heard >= timeout_ ? Remove(entry, "stopped sending heartbeats")
                                                  : std::next(entry);
  }
}

uint64_t Membership::FreshTerm() const {
  const std::string digest = Sha256Hex(absl::StrCat(incarnation_, "/", revision_));
  return std::stoull(digest.substr(0, 2 * sizeof(uint64_t)), nullptr, 16);
}

void Membership::EndTerm(const std::string& name) {
  ++revision_;
  quorums_.at(name).term = FreshTerm();
}

const Membership::JobQuorum* Membership::FindQuorum(const std::string& name) const {
  const auto quorum = quorums_.find(name);
  return quorum == quorums_.end() ? nullptr : &quorum->second;
}

v1::View Membership::View() const {
  v1::View view;
  view.set_incarnation(incarnation_);
  view.set_settled(settled_);
  *view.mutable_heartbeat_timeout() = ToProto(timeout_);
  for (const auto& [id, entry] : entries_) {
    v1::Member& member = *view.add_members() = entry.member;
    if (member.has_claim()) member.mutable_claim()->clear_key();
  }
  for (const auto& [name, state] : quorums_) {
    v1::Quorum& quorum = *view.add_quorums();
    quorum.set_job_id(state.job_id);
    quorum.set_key_digest(state.key_digest);
    quorum.set_generation_id(state.generation_id);
    quorum.set_generation(state.generation);
    quorum.set_counter(state.counter);
    quorum.set_term(state.term);
    for (const auto& [id, incarnation] : state.members) quorum.add_members(id);
    quorum.set_formed(state.members.size() >= std::max(state.min_members, 1U));
    quorum.set_reason(absl::StrCat(state.members.size(), " alive, and at least ", state.min_members,
                                   " needed. Last change: ", state.last_change, "."));
  }
  return view;
}

void Membership::NoticePause(absl::Time now) {
  if (pause_.Observe(now, timeout_ / 2) == absl::ZeroDuration()) return;
  for (auto& [id, entry] : entries_) entry.heard = now;
  lenient_until_ = now + timeout_;
  started_ = now;
}

void Membership::Claim(const v1::Member& member) {
  const v1::JobClaim& claim = member.claim();
  if (claim.job_id().empty()) return;
  JobQuorum& quorum = quorums_[QuorumName(claim.job_id(), claim.key())];
  if (++quorum.claims == 1) {
    quorum.job_id = claim.job_id();
    quorum.key_digest = KeyDigest(claim.key());
    quorum.born = revision_;
  }
  if (claim.generation() < quorum.generation) return;
  // A coordinator that was restored from a backup repeats generation numbers, so the ids are
  // compared too. If the later claim is the stale one, the coordinator sees that and raises the
  // number.
  if (claim.generation() > quorum.generation || claim.generation_id() != quorum.generation_id) {
    quorum.members.clear();
    quorum.term = FreshTerm();
  }
  quorum.generation = claim.generation();
  quorum.generation_id = claim.generation_id();
  quorum.min_members = claim.min_members();
  quorum.members[member.id()] = member.incarnation();
  quorum.counter = revision_;
  ++quorum.changes;
  quorum.last_change = member.id() + " joined";
}

void Membership::Release(const v1::Member& member, std::string_view how) {
  const auto quorum = quorums_.find(QuorumName(member.claim().job_id(), member.claim().key()));
  if (quorum == quorums_.end()) return;
  if (quorum->second.members.erase(member.id()) > 0) {
    quorum->second.counter = revision_;
    ++quorum->second.changes;
    quorum->second.last_change = absl::StrCat(member.id(), " ", how);
  }
  if (--quorum->second.claims == 0) quorums_.erase(quorum);
}

Membership::Entries::iterator Membership::Remove(Entries::iterator entry, std::string_view how) {
  ++revision_;
  Release(entry->second.member, how);
  return entries_.erase(entry);
}

}  // namespace regatta
