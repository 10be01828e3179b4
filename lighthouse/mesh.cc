#include "lighthouse/mesh.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/job/traits.h"
#include "common/rpc/address.h"
#include "lighthouse/quorum_rules.h"

namespace regatta {
namespace {

constexpr size_t kMaxSharedBytes = 64 << 10;
constexpr size_t kSharedKeysPerReplica = 16;
constexpr size_t kEagerReplicas = 64;

constexpr const char* kRemedy =
    ". Start each worker with --open-mesh, and with --advertise HOST if the others know it by "
    R"(another address. Or use "transport": "hub", where workers only dial out.)";

bool IsLoopback(const std::string& text) {
  const absl::StatusOr<Address> address = ParseAddress("", text);
  return address.ok() && address->IsLoopback();
}

}  // namespace

bool Mesh::eager() const { return entries_.size() <= kEagerReplicas; }

void Mesh::CountDebts(const Entry& entry, int sign) {
  if (!attempt_ || entry.attempt != attempts_) return;
  if (entry.request.vote().attempt() != attempts_) unvoted_ += sign;
  if (entry.request.trained_deal() != attempt_->deal()) untrained_ += sign;
}

bool Mesh::Hear(const v1::ReplicateRequest& request, uint64_t stream) {
  Entry& entry = entries_[request.replica().worker()];
  if (stream < entry.stream) return false;
  const bool replaces = entry.stream != 0 && stream > entry.stream;
  if (replaces) ++revision_;
  if (stream > entry.stream) entry = {.request = {}, .stream = stream};
  CountDebts(entry, -1);
  entry.request = request;
  CountDebts(entry, 1);
  sharded_ |= request.sharded();
  if (!attempt_) return eager();
  const bool against = request.vote().attempt() == attempts_ && !request.vote().has_contribution();
  return replaces || against || unvoted_ == 0 || (untrained_ == 0 && !attempt_->trained());
}

void Mesh::Disconnect(const std::string& worker, uint64_t stream) {
  const auto entry = entries_.find(worker);
  if (entry != entries_.end() && entry->second.stream == stream) entries_.erase(entry);
}

Mesh::Entries Mesh::Eligible(const Membership::JobQuorum& quorum) {
  Entries eligible;
  for (auto& [worker, entry] : entries_) {
    const auto member = quorum.members.find(worker);
    if (member != quorum.members.end() && entry.expelled.empty() &&
        member->second == entry.request.replica().incarnation()) {
      eligible.push_back(&entry);
    }
  }
  // A worker that was taken for lost may be back, and not know yet that its slot is another's.
  std::map<uint32_t, uint64_t> latest_task;
  for (const Entry* entry : eligible) {
    uint64_t& latest = latest_task[entry->request.replica().slot()];
    latest = std::max(latest, entry->request.replica().task());
  }
  std::erase_if(eligible, [&](const Entry* entry) {
    return entry->request.replica().task() < latest_task[entry->request.replica().slot()];
  });
  std::ranges::stable_sort(eligible, {}, [](Entry* e) { return e->request.replica().slot(); });
  return eligible;
}

std::optional<v1::Version> Mesh::VersionOf(const Entry& entry) const {
  // A replica that voted for the latest commit will apply the verdict before it does anything else.
  if (verdict_ && entry.request.vote().attempt() == verdict_->attempt()) return verdict_->version();
  if (!entry.request.has_version() || entry.diverged) return std::nullopt;
  return entry.request.version();
}

bool Mesh::Holds(const Entry& entry, const v1::Version& version) const {
  const std::optional<v1::Version> held = VersionOf(entry);
  return held && OrderOf(*held) == OrderOf(version);
}

void Mesh::Decide(const Membership::JobQuorum& quorum, absl::Duration join_timeout,
                  absl::Time now) {
  if (lost_) return;
  const auto holder_among = [this](const Entries& entries, const v1::Version& version) {
    return std::ranges::any_of(entries, [&](Entry* entry) { return Holds(*entry, version); });
  };
  Entries eligible = Eligible(quorum);
  if (attempt_) {
    Entries present = eligible;
    std::erase_if(present, [this](Entry* entry) { return entry->attempt != attempts_; });
    if (CountVotes(present, quorum.generation)) return;
    const v1::Attempt ended = std::exchange(attempt_, std::nullopt).value_or(v1::Attempt());
    ++revision_;
    for (Entries* entries : {&eligible, &present}) {
      std::erase_if(*entries, [](Entry* entry) { return !entry->expelled.empty(); });
    }
    const bool aborted = !verdict_ || verdict_->attempt() != ended.number();
    if (aborted) group_size_ = 0;
    if (sharded_ && verdict_ && !aborted) {
      Open(present, verdict_->version(), nullptr).set_regroup(eligible.size() > present.size());
      return;
    }
    if (!sharded_ && aborted && present.size() >= quorum.min_members &&
        holder_among(present, ended.version()) && present[0]->request.keep_deals()) {
      Open(present, ended.version(), &ended);
      return;
    }
  }

  if (sharded_ && attempts_ > 0) {
    // The mesh is not lost until each expelled replica has had the chance to hear why.
    lost_ = std::ranges::none_of(entries_, [&](const auto& entry) {
      return !entry.second.expelled.empty() && quorum.members.contains(entry.first);
    });
    return;
  }

  first_asked_ = eligible.empty() ? absl::InfiniteFuture() : std::min(first_asked_, now);
  // Unless the mesh can simply continue, it waits for all replicas, since one that has yet to ask
  // may hold a later version than any that has asked.
  const bool continuing = verdict_ ? holder_among(eligible, verdict_->version()) : attempts_ > 0;
  if (DecideQuorum({quorum.claims, eligible.size(), first_asked_, continuing},
                   {quorum.min_members, join_timeout}, now) != QuorumDecision::kIssue) {
    return;
  }
  lost_ = verdict_ && !continuing;
  if (lost_) return;
  v1::Version latest = verdict_ ? verdict_->version() : eligible[0]->request.checkpoint();
  for (const Entry* entry : eligible) {
    const v1::Version held = VersionOf(*entry).value_or(latest);
    if (!verdict_ && OrderOf(held) > OrderOf(latest)) latest = held;
  }
  Open(eligible, latest, nullptr);
}

bool Mesh::CountVotes(const Entries& present, uint64_t generation) {
  if (!attempt_ || std::ssize(present) < attempt_->participants_size()) return false;
  size_t in_favour = 0;
  bool trained = true;
  for (const Entry* entry : present) {
    const v1::Vote& vote = entry->request.vote();
    trained &= entry->request.trained_deal() == attempt_->deal();
    if (vote.attempt() != attempts_) continue;
    if (!vote.has_contribution()) {
      Expel(*entry, present);
      return false;
    }
    ++in_favour;
  }
  if (in_favour < present.size()) {
    if (trained && !attempt_->trained()) {
      attempt_->set_trained(true);
      ++revision_;
    }
    return true;
  }
  const auto digest = [](const Entry* e) { return e->request.vote().contribution().digest(); };
  for (Entry* entry : present) entry->diverged = digest(entry) != digest(present[0]);
  if (std::ranges::none_of(present, &Entry::diverged)) Commit(present, generation);
  return false;
}

void Mesh::Commit(const Entries& participants, uint64_t generation) {
  if (!attempt_) return;
  v1::Verdict& verdict = verdict_.emplace();
  verdict.set_attempt(attempts_);
  verdict.mutable_version()->set_generation(generation);
  verdict.mutable_version()->set_commits(attempt_->version().commits() + 1);
  for (const Entry* entry : participants) {
    *verdict.add_contributions() = entry->request.vote().contribution();
  }
  ++commits_;
}

void Mesh::Expel(const Entry& accuser, const Entries& present) {
  const auto address = [](const Entry* entry) { return entry->request.replica().address(); };
  const auto& names = accuser.request.vote().unreachable();
  const std::string& name = accuser.request.replica().worker();
  Entries accused = present;
  std::erase_if(accused, [&](Entry* entry) {
    return std::ranges::count(names, entry->request.replica().worker()) == 0;
  });
  const auto holds = [this](const Entry* e) { return attempt_ && Holds(*e, attempt_->version()); };
  // Whom to expel: a joiner yields to replicas that were doing well without it. Failing that, a
  // peer with a loopback address is plainly the cause. And an accuser that reaches nobody is
  // likelier the cause than all the others.
  const bool joiner = !holds(&accuser) && std::ranges::any_of(accused, holds);
  if (!joiner && std::ranges::any_of(accused, IsLoopback, address)) {
    std::erase_if(accused, [&](Entry* entry) { return !IsLoopback(address(entry)); });
  } else if (joiner || (accused.size() > 1 && accused.size() + 1 == present.size())) {
    entries_.at(name).expelled =
        absl::StrCat("it cannot reach its peers, such as ", accused[0]->request.replica().worker(),
                     " at ", address(accused[0]), kRemedy);
    return;
  }
  for (Entry* entry : accused) {
    entry->expelled =
        absl::StrCat("its peer ", name, " cannot reach it at ", address(entry), kRemedy);
  }
}

v1::Attempt& Mesh::Open(const Entries& participants, const v1::Version& version,
                        const v1::Attempt* same_deal) {
  const auto was_in_last = [this](Entry* entry) { return entry->attempt == attempts_; };
  if (participants.size() != group_size_ || !std::ranges::all_of(participants, was_in_last)) {
    ++group_;
    shared_.clear();
  }
  group_size_ = participants.size();
  v1::Attempt& attempt = attempt_.emplace();
  attempt.set_number(++attempts_);
  *attempt.mutable_version() = version;
  attempt.set_group(group_);
  attempt.set_deal(same_deal == nullptr ? attempts_ : same_deal->deal());
  if (same_deal != nullptr) *attempt.mutable_dealt() = same_deal->dealt();

  std::vector<uint32_t> sources;
  for (uint32_t rank = 0; rank < participants.size(); ++rank) {
    if (Holds(*participants[rank], version)) sources.push_back(rank);
  }
  // The turn starts at the attempt's number, so that a second try uses another source.
  size_t turn = attempts_;
  unvoted_ = untrained_ = 0;
  for (Entry* entry : participants) {
    entry->attempt = attempts_;
    CountDebts(*entry, 1);
    v1::Participant& participant = *attempt.add_participants();
    *participant.mutable_replica() = entry->request.replica();
    if (same_deal == nullptr) attempt.add_dealt(participant.replica().worker());
    if (sources.empty()) {
      participant.set_from_checkpoint(true);
    } else if (!Holds(*entry, version)) {
      participant.set_from_rank(sources[turn++ % sources.size()]);
      ++heals_;
    }
  }
  first_asked_ = absl::InfiniteFuture();
  ++revision_;
  return attempt;
}

Mesh::Standing Mesh::StandingOf(const std::string& worker, uint64_t stream) const {
  const auto found = entries_.find(worker);
  if (found == entries_.end() || found->second.stream != stream) return {.over = true};
  const Entry& entry = found->second;
  return {attempt_ && entry.attempt == attempts_ ? &*attempt_ : nullptr,
          verdict_ && entry.request.vote().attempt() == verdict_->attempt() ? &*verdict_ : nullptr,
          entry.expelled};
}

absl::StatusOr<v1::ShareResponse> Mesh::Share(const v1::ShareRequest& request) {
  if (!attempt_ || request.group() != group_) return absl::AbortedError("the group is over.");
  if (request.has_value()) {
    if (request.key().size() + request.value().size() > kMaxSharedBytes ||
        shared_.size() >= kSharedKeysPerReplica * group_size_) {
      return absl::ResourceExhaustedError("a group may share 16 values of 64 KiB per replica.");
    }
    shared_[request.key()] = request.value();
  }
  v1::ShareResponse response;
  if (const auto found = shared_.find(request.key()); found != shared_.end()) {
    response.set_value(found->second);
  }
  return response;
}

}  // namespace regatta
