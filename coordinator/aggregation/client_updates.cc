#include "coordinator/aggregation/client_updates.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/adapters.h"

namespace regatta {
namespace {

// The blocks of all clients take 16 MiB together, with as many clients as a job may have.
constexpr uint64_t kPeerBlockValues = 1 << 14;

absl::Status Unlike(const std::string& name) {
  return absl::InvalidArgumentError("the clients' tensors " + Quoted(name) +
                                    " cannot be mixed: they are not alike.");
}

absl::Status AddCosines(Peers& peers, uint64_t columns, Peers::Blocks& sums) {
  Peers::Blocks factors(peers.size(), std::vector<double>(columns));
  RETURN_IF_ERROR(peers.EachBlock([&](uint64_t begin, const Peers::Blocks& blocks) {
    for (size_t i = 0; i < blocks.size(); ++i) {
      for (uint64_t at = begin; const double value : blocks[i])
        factors[i][at++ % columns] += value * value;
    }
    return absl::OkStatus();
  }));
  for (std::vector<double>& squares : factors) {
    for (double& factor : squares) factor = factor > 0 ? 1 / std::sqrt(factor) : 0;
  }
  return peers.EachBlock([&](uint64_t begin, Peers::Blocks unit) {
    for (size_t i = 0; i < unit.size(); ++i) {
      for (uint64_t at = begin; double& value : unit[i]) value *= factors[i][at++ % columns];
      for (size_t j = 0; j <= i; ++j) {
        sums[j][i] = sums[i][j] +=
            std::inner_product(unit[i].begin(), unit[i].end(), unit[j].begin(), 0.0);
      }
    }
    return absl::OkStatus();
  });
}

}  // namespace

absl::StatusOr<Peers> Peers::Find(std::span<ClientUpdate> updates, const std::string& name) {
  std::vector<size_t> places;
  for (const ClientUpdate& update : updates) {
    const std::optional<size_t> place = update.reader.Find(name);
    if (!place) return Unlike(name);
    places.push_back(*place);
    if (update.reader.layout()[*place].dtype != updates[0].reader.layout()[places[0]].dtype)
      return Unlike(name);
  }
  return Peers(updates, std::move(places));
}

bool Peers::SameShapes() const {
  for (size_t i = 1; i < size(); ++i) {
    if (info(i).shape != info(0).shape) return false;
  }
  return true;
}

absl::StatusOr<std::string_view> Peers::ReadBytes(size_t update, size_t count) {
  bytes_.resize(count * ElementSize(info(update).dtype));
  RETURN_IF_ERROR(updates_[update].reader.Read(places_[update], bytes_).status());
  return bytes_;
}

absl::Status Peers::Read(size_t update, size_t count, std::vector<double>& values) {
  if (!IsFloating(info(update).dtype)) return Unlike(info(update).name);
  ASSIGN_OR_RETURN(const std::string_view bytes, ReadBytes(update, count));
  values.resize(count);
  Widen(info(update).dtype, bytes, values);
  return absl::OkStatus();
}

absl::Status Peers::EachBlock(const std::function<absl::Status(uint64_t, const Blocks&)>& visit) {
  if (!SameShapes()) return Unlike(info(0).name);
  Blocks blocks(size());
  for (uint64_t begin = 0; begin < info(0).Elements(); begin += kPeerBlockValues) {
    for (size_t i = 0; i < size(); ++i)
      RETURN_IF_ERROR(Read(i, std::min(kPeerBlockValues, info(0).Elements() - begin), blocks[i]));
    RETURN_IF_ERROR(visit(begin, blocks));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::vector<double>>> CompareWeights(std::span<ClientUpdate> updates) {
  Peers::Blocks sums(updates.size(), std::vector<double>(updates.size()));
  uint64_t all_columns = 0;
  for (const TensorInfo& tensor : updates[0].reader.layout()) {
    if (!IsFloatingParameter(tensor) || tensor.shape.size() < 2 || tensor.Elements() == 0 ||
        IsRouter(tensor.name))
      continue;
    ASSIGN_OR_RETURN(Peers peers, Peers::Find(updates, tensor.name));
    const uint64_t columns = tensor.Elements() / tensor.shape[0];
    RETURN_IF_ERROR(AddCosines(peers, columns, sums));
    all_columns += columns;
  }
  for (std::vector<double>& row : sums) {
    for (double& sum : row) sum /= static_cast<double>(all_columns);
  }
  return sums;
}

}  // namespace regatta
