#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "lighthouse/membership.h"
#include "lighthouse/mesh.h"

namespace regatta {

// Every job's Mesh, each for as long as its quorum's term lasts. It reads no clock and takes no
// lock.
class Meshes {
 public:
  // What stays the same throughout one replica's connection.
  struct Stream {
    // The QuorumName of the replica's job. Every `name` below is one too.
    std::string quorum;
    uint64_t term = 0;
    std::string worker;
    // Rises with each new connection.
    uint64_t number = 0;
  };

  explicit Meshes(Membership& membership) : membership_(membership) {}

  // Aborted: the term is over, or the worker superseded. InvalidArgument: the request is malformed,
  // or not this stream's.
  absl::Status Hear(const Stream& stream, const v1::ReplicateRequest& request, absl::Time now);
  void Disconnect(const Stream& stream, absl::Time now);
  absl::StatusOr<v1::ShareResponse> Share(const v1::ShareRequest& request);
  // Call it after each change to the membership.
  void FollowMembership(absl::Time now);
  // Call it with each of the membership's ticks.
  void Tick(absl::Time now);

  Mesh::Standing StandingOf(const Stream& stream) const;
  // A number that changes whenever the stream's standing may have changed. Zero once the term is
  // over.
  uint64_t Revision(const Stream& stream) const;
  // The meshes whose responses or shared values may have changed since the last call.
  std::set<std::string> TakeChanged() { return std::exchange(changed_, {}); }
  // The meshes, by QuorumName.
  const std::map<std::string, Mesh>& all() const { return meshes_; }

 private:
  const Mesh* Find(const std::string& name, uint64_t term) const;
  // `seen` is the mesh's revision before the event.
  void Decide(const std::string& name, uint64_t seen, absl::Time now);

  Membership& membership_;
  std::map<std::string, Mesh> meshes_;
  std::set<std::string> changed_;
};

}  // namespace regatta
