#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/base/time.h"
#include "regatta/v1/lighthouse.pb.h"

namespace regatta {

inline constexpr absl::Duration kDefaultHeartbeatTimeout = absl::Seconds(5);

// How often a member with no news should send a heartbeat. That is every second, or more often if
// the timeout needs it. With many members it is less often, if the timeout allows, since heartbeats
// would otherwise take the time that their rounds need.
absl::Duration HeartbeatPeriod(absl::Duration timeout, size_t members);

// The name under which a job's quorum and mesh are kept. Claims and replicas meet in one quorum
// only if they have the same job and the same key. The coordinator gives the key to that job's
// workers alone, so the lighthouse need not know who they are.
std::string QuorumName(std::string_view job_id, std::string_view key);

// Who is alive, and who is in each job's quorum. It reads no clock and takes no lock.
//
// Invariants: an id has at most one live incarnation. A quorum holds exactly the live members that
// claim the job's highest generation, and its counter rises whenever they change. Nothing is kept
// about the dead, nor about a job that no live member claims.
class Membership {
 public:
  struct JobQuorum {
    std::string job_id;
    std::string key_digest;
    // The revision at which it was first claimed.
    uint64_t born = 0;
    uint64_t generation = 0;
    uint64_t generation_id = 0;
    uint64_t counter = 0;
    uint64_t term = 0;
    uint32_t min_members = 0;
    // From ids to incarnations.
    std::map<std::string, uint64_t> members;
    // How many live members claim the job, in any generation.
    size_t claims = 0;
    // How often its members have changed, and how they last did.
    uint64_t changes = 0;
    std::string last_change;
  };

  Membership(uint64_t incarnation, absl::Duration timeout, absl::Time now);

  // `stream` rises with each new connection.
  // InvalidArgument: a bad id. AlreadyExists: another incarnation is alive under it.
  // ResourceExhausted: too many members.
  absl::Status Heartbeat(const v1::Member& member, uint64_t stream, absl::Time now);
  // A member's connection closed: it is dead, unless it has a newer one.
  void Disconnect(const std::string& id, uint64_t stream, absl::Time now);
  // Removes the members that have been silent for the timeout. Call it many times per timeout: a
  // longer gap is taken for a pause of the lighthouse itself, after which everyone gets a full
  // timeout.
  void Tick(absl::Time now);

  // Gives a quorum a new term. These three go by QuorumName.
  void EndTerm(const std::string& name);

  // Null if no live member claims it.
  const JobQuorum* FindQuorum(const std::string& name) const;
  const std::map<std::string, JobQuorum>& quorums() const { return quorums_; }

  v1::View View() const;
  // Rises when the view changes in more than members' phases and progress.
  uint64_t revision() const { return revision_; }
  absl::Duration timeout() const { return timeout_; }
  absl::Duration period() const { return HeartbeatPeriod(timeout_, entries_.size()); }

 private:
  struct Entry {
    v1::Member member;
    uint64_t stream = 0;
    absl::Time heard;
  };
  using Entries = std::map<std::string, Entry>;

  // A new term. Incarnations are random, so no two lighthouses share a term. A term admits a
  // replica to a mesh, so it must not be possible to work it out from another job's term.
  uint64_t FreshTerm() const;
  void NoticePause(absl::Time now);
  void Claim(const v1::Member& member);
  void Release(const v1::Member& member, std::string_view how);
  Entries::iterator Remove(Entries::iterator entry, std::string_view how);

  uint64_t incarnation_;
  absl::Duration timeout_;
  absl::Time started_;
  bool settled_ = false;
  PauseDetector pause_;
  // Until then, a closed connection may be the result of our own pause.
  absl::Time lenient_until_ = absl::InfinitePast();
  Entries entries_;
  std::map<std::string, JobQuorum> quorums_;
  // Quorums take their counters from this, so a job that is forgotten and claimed again never
  // repeats a quorum's id.
  uint64_t revision_ = 1;
};

}  // namespace regatta
