#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/rpc/address.h"
#include "regatta/internal/launch.pb.h"

namespace regatta {

// Where the ranks of a launch find one another.
struct Meeting {
  // The numeric address of the store through which the ranks meet.
  Address master;
  // The store's listening socket. Only rank 0 has one, and not if the launcher serves the store.
  Descriptor listener = {};
  // The numeric address of this rank, for its peers.
  std::string host = {};
  // The file that gives the master's address, while the others may still need it.
  std::unique_ptr<ScratchPath> notice = {};
};

// Only for a launch of more than one rank. Rank 0 starts to listen, and the others wait until it
// does. MPI does not say where rank 0 is, so under MPI rank 0 leaves its address in the results
// folder.
absl::StatusOr<Meeting> Meet(const internal::LaunchOrder& order);

}  // namespace regatta
