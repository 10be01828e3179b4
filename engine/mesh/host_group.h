#pragma once

#include <string>
#include <vector>

#include "engine/mesh/tensor_source.h"

namespace regatta {

// The collectives that a caller lends the engine, on buffers of the host. Each works in place, and
// returns once it is done. After an error, which is Unavailable if the group has failed, it may go
// on writing to its buffers.
class HostGroup {
 public:
  virtual ~HostGroup() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // `type` is kF32 or kF64.
  virtual absl::Status Sum(const HostBytes& values, DType type) = 0;
  // Each buffer has an equal part for each rank. In AllGather, each rank's own part of `whole` goes
  // to all. In AllToAll, part r of each rank's `parts` goes to rank r.
  virtual absl::Status AllGather(const HostBytes& whole) = 0;
  virtual absl::Status AllToAll(const HostBytes& received, const HostBytes& parts) = 0;
  // From rank 0.
  virtual absl::Status Broadcast(const HostBytes& values) = 0;
};

// Gives every rank the `answer` of rank 0, or its error. The other ranks' answers are ignored.
absl::StatusOr<std::string> FromFirstRank(const absl::StatusOr<std::string>& answer,
                                          HostGroup& group);
// Gives every rank's `own`, in the order of the ranks. Short strings take a single collective.
absl::StatusOr<std::vector<std::string>> FromAllRanks(const std::string& own, HostGroup& group);
// Rank 0's tensors, or its error. All ranks must read the same ones in the same order.
absl::StatusOr<TensorSource> TensorsOfFirstRank(const absl::StatusOr<TensorSource>& own,
                                                HostGroup& group);

// As FromAllRanks, for protobuf messages.
template <typename Message>
absl::StatusOr<std::vector<Message>> MessagesOfAllRanks(const Message& own, HostGroup& group) {
  if (group.size() == 1) return std::vector{own};
  const absl::StatusOr<std::vector<std::string>> all = FromAllRanks(own.SerializeAsString(), group);
  if (!all.ok()) return all.status();
  std::vector<Message> messages(all->size());
  for (size_t rank = 0; rank < all->size(); ++rank) {
    if (!messages[rank].ParseFromString((*all)[rank]))
      return absl::DataLossError("a rank's figures arrived damaged");
  }
  return messages;
}

}  // namespace regatta
