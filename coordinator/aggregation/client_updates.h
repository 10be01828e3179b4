#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "common/tensor/tensor_file.h"

namespace regatta {

struct ClientUpdate {
  uint32_t client = 0;
  // Its layout is that of the client's tensors in the last round, without the frozen ones.
  TensorReader reader;
  uint64_t shard_samples = 0;
};

// One tensor of each update of a `personalized` round, read side by side.
class Peers {
 public:
  // InvalidArgument unless every update has it, with one dtype. `updates` is not empty.
  static absl::StatusOr<Peers> Find(std::span<ClientUpdate> updates, const std::string& name);

  size_t size() const { return places_.size(); }
  const TensorInfo& info(size_t update) const {
    return updates_[update].reader.layout()[places_[update]];
  }
  bool SameShapes() const;

  // Reads the next `count` elements of the tensor in one update.
  absl::StatusOr<std::string_view> ReadBytes(size_t update, size_t count);
  // Like ReadBytes, but converts a floating tensor's elements to doubles.
  absl::Status Read(size_t update, size_t count, std::vector<double>& values);

  // Goes through a floating tensor a block at a time: `visit` gets the first element's position,
  // and each update's values. InvalidArgument unless the shapes are the same.
  using Blocks = std::vector<std::vector<double>>;
  absl::Status EachBlock(
      const std::function<absl::Status(uint64_t begin, const Blocks& blocks)>& visit);

 private:
  Peers(std::span<ClientUpdate> updates, std::vector<size_t> places)
      : updates_(updates), places_(std::move(places)) {}

  std::span<ClientUpdate> updates_;
  std::vector<size_t> places_;
  std::string bytes_;
};

// For each pair of updates, the mean cosine between matching columns of their shared matrices. With
// adapters, those matrices are the factors. A column of zeros counts as 0.
absl::StatusOr<std::vector<std::vector<double>>> CompareWeights(std::span<ClientUpdate> updates);

}  // namespace regatta
