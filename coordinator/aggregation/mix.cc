#include "coordinator/aggregation/mix.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/adapters.h"
#include "common/tensor/splice.h"
#include "coordinator/aggregation/low_rank.h"

namespace regatta {
namespace {

// Whether the tensor is a client's own, which is copied without being mixed.
bool IsOwn(const TensorInfo& tensor) {
  return tensor.role == v1::TENSOR_ROLE_PRIVATE || tensor.name.ends_with(kActiveRank);
}

absl::Status NotAnAdapter(std::string_view name) {
  return absl::InvalidArgumentError(Quoted(name) + " does not have the shapes of an adapter.");
}

absl::StatusOr<std::vector<Factor>> ReadFactors(Peers& peers) {
  std::vector<Factor> factors(peers.size());
  for (size_t i = 0; i < factors.size(); ++i) {
    const TensorInfo& tensor = peers.info(i);
    if (tensor.shape.size() != 2 || tensor.Elements() == 0) return NotAnAdapter(tensor.name);
    factors[i] = {tensor.shape[0], tensor.shape[1], {}};
    RETURN_IF_ERROR(peers.Read(i, tensor.Elements(), factors[i].values));
  }
  return factors;
}

// Writes each client's mixed tensors into the next round's file.
class Mixer {
 public:
  // `weights[i][j]` is how much the client of update i takes from update j.
  Mixer(const v1::JobSpec& spec, const TensorReader& last, std::span<ClientUpdate> updates,
        Matrix weights, TensorWriter& writer)
      : spec_(spec),
        last_(last),
        updates_(updates),
        weights_(std::move(weights)),
        writer_(writer),
        written_(last.layout().size()) {}

  // Writes all that the updates decide, and gives which tensors those are.
  absl::StatusOr<std::vector<bool>> Run() {
    for (size_t i = 0; i < updates_.size(); ++i) {
      TensorReader& file = updates_[i].reader;
      for (size_t tensor = 0; tensor < file.layout().size(); ++tensor) {
        const TensorInfo& info = file.layout()[tensor];
        if (IsOwn(info)) {
          ASSIGN_OR_RETURN(const size_t place, Claim(i, info.name));
          RETURN_IF_ERROR(CopyTensor(file, tensor, writer_, place));
        } else if (i == 0) {
          RETURN_IF_ERROR(MixTensor(info));
        }
      }
    }
    return written_;
  }

 private:
  // Returns the index of an update's tensor in the round's file, and marks that tensor as written.
  absl::StatusOr<size_t> Claim(size_t update, std::string_view name) {
    const std::optional<size_t> place =
        last_.Find(absl::StrCat(ClientName(updates_[update].client), "/", name));
    if (!place)
      return absl::InvalidArgumentError("tensor " + Quoted(name) + " is not part of the model.");
    written_[*place] = true;
    return *place;
  }

  absl::Status Write(size_t update, std::string_view name, std::span<const double> values) {
    ASSIGN_OR_RETURN(const size_t place, Claim(update, name));
    const DType dtype = last_.layout()[place].dtype;
    bytes_.resize(values.size() * ElementSize(dtype));
    Narrow(dtype, values, bytes_);
    if (!AllFinite(dtype, bytes_))
      return absl::InvalidArgumentError("tensor " + Quoted(name) +
                                        " overflowed in mixing. A lower learning rate may help.");
    return writer_.Append(place, bytes_);
  }

  absl::Status MixTensor(const TensorInfo& tensor) {
    const std::string& rule = spec_.strategy().personalized().aggregation();
    if (ExpertOf(tensor.name) && (rule == "flexlora" || rule == "hetlora")) {
      std::string_view layer = tensor.name;
      return absl::ConsumeSuffix(&layer, kFactorA) ? MixAdapter(layer) : absl::OkStatus();
    }
    ASSIGN_OR_RETURN(Peers peers, Peers::Find(updates_, tensor.name));
    if (!IsFloating(tensor.dtype)) return MixIntegers(peers);
    if (peers.SameShapes() || rule.empty()) return MixFloats(peers);
    ASSIGN_OR_RETURN(std::vector<Factor> factors, ReadFactors(peers));
    AveragePadded(factors);
    for (size_t i = 0; i < factors.size(); ++i)
      RETURN_IF_ERROR(Write(i, tensor.name, factors[i].values));
    return absl::OkStatus();
  }

  absl::Status MixFloats(Peers& peers) {
    std::vector<double> sums;
    return peers.EachBlock([&](uint64_t /*begin*/, const Peers::Blocks& blocks) {
      for (size_t i = 0; i < blocks.size(); ++i) {
        if (i == 0 || weights_[i] != weights_[i - 1]) {
          // Adding to a negative zero changes nothing, not even a sign.
          sums.assign(blocks[0].size(), -0.0);
          for (size_t j = 0; j < blocks.size(); ++j) {
            const double weight = weights_[i][j];
            for (size_t k = 0; weight > 0 && k < sums.size(); ++k) sums[k] += weight * blocks[j][k];
          }
        }
        RETURN_IF_ERROR(Write(i, peers.info(0).name, sums));
      }
      return absl::OkStatus();
    });
  }

  // Each client gets the maximum over the clients that it takes from. Integer tensors are counters,
  // and small enough to read whole.
  absl::Status MixIntegers(Peers& peers) {
    const TensorInfo& tensor = peers.info(0);
    if (!peers.SameShapes()) return NotAnAdapter(tensor.name);
    for (size_t i = 0; i < peers.size(); ++i) {
      bytes_.clear();
      for (size_t j = 0; j < peers.size(); ++j) {
        if (weights_[i][j] == 0) continue;
        ASSIGN_OR_RETURN(const std::string_view bytes, peers.ReadBytes(j, tensor.Elements()));
        if (bytes_.empty()) bytes_ = bytes;
        KeepLarger(tensor.dtype, bytes, bytes_);
      }
      ASSIGN_OR_RETURN(const size_t place, Claim(i, tensor.name));
      RETURN_IF_ERROR(writer_.Append(place, bytes_));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<ClientAdapter>> ReadAdapters(std::string_view layer) {
    ASSIGN_OR_RETURN(Peers first, Peers::Find(updates_, absl::StrCat(layer, kFactorA)));
    ASSIGN_OR_RETURN(Peers second, Peers::Find(updates_, absl::StrCat(layer, kFactorB)));
    ASSIGN_OR_RETURN(std::vector<Factor> a, ReadFactors(first));
    ASSIGN_OR_RETURN(std::vector<Factor> b, ReadFactors(second));
    std::vector<ClientAdapter> adapters;
    for (size_t i = 0; i < updates_.size(); ++i) {
      if (a[i].rows != b[i].columns || a[i].columns != a[0].columns || b[i].rows != b[0].rows)
        return NotAnAdapter(layer);
      adapters.push_back({a[i], b[i], ScaleOf(spec_.model().lora(), updates_[i].client),
                          static_cast<double>(updates_[i].shard_samples)});
    }
    return adapters;
  }

  absl::Status ReadActiveRanks(std::string_view layer, std::span<ClientAdapter> adapters) {
    ASSIGN_OR_RETURN(Peers ranks, Peers::Find(updates_, absl::StrCat(layer, kActiveRank)));
    for (size_t i = 0; i < adapters.size(); ++i) {
      if (ranks.info(i).Describe() != "I64[]") return NotAnAdapter(layer);
      ASSIGN_OR_RETURN(const std::string_view bytes, ranks.ReadBytes(i, 1));
      std::memcpy(&adapters[i].active_rank, bytes.data(), bytes.size());
    }
    return absl::OkStatus();
  }

  absl::Status MixAdapter(std::string_view layer) {
    ASSIGN_OR_RETURN(std::vector<ClientAdapter> adapters, ReadAdapters(layer));
    if (spec_.strategy().personalized().aggregation() == "hetlora") {
      RETURN_IF_ERROR(ReadActiveRanks(layer, adapters));
      MergeByNorms(adapters);
    } else {
      MergeByProducts(adapters);
    }
    for (size_t i = 0; i < adapters.size(); ++i) {
      RETURN_IF_ERROR(Write(i, absl::StrCat(layer, kFactorA), adapters[i].a.values));
      RETURN_IF_ERROR(Write(i, absl::StrCat(layer, kFactorB), adapters[i].b.values));
    }
    return absl::OkStatus();
  }

  const v1::JobSpec& spec_;
  const TensorReader& last_;
  std::span<ClientUpdate> updates_;
  Matrix weights_;
  TensorWriter& writer_;
  std::vector<bool> written_;
  std::string bytes_;
};

absl::StatusOr<Matrix> TrustOf(const v1::JobSpec& spec, uint64_t round,
                               std::span<ClientUpdate> updates, Matrix scores) {
  const v1::Trust& rule = spec.strategy().personalized().trust();
  std::vector<bool> present(spec.workers().count());
  for (const ClientUpdate& update : updates) present[update.client] = true;
  if (scores.empty()) scores = NoScores(present.size());
  if (rule.has_weights() && !updates.empty() && round >= rule.first_round()) {
    ASSIGN_OR_RETURN(const Matrix cosines, CompareWeights(updates));
    for (size_t i = 0; i < updates.size(); ++i) {
      for (size_t j = 0; j < updates.size(); ++j)
        scores[updates[i].client][updates[j].client] = cosines[i][j];
    }
  }
  return TrustMatrix(rule, round, present, scores);
}

}  // namespace

absl::StatusOr<Mixed> MixClients(const v1::JobSpec& spec, uint64_t round, TensorReader& last,
                                 std::span<ClientUpdate> updates, Matrix scores, const Path& out) {
  Mixed mixed;
  Matrix weights(updates.size(),
                 std::vector<double>(updates.size(),
                                     1 / static_cast<double>(std::max<size_t>(updates.size(), 1))));
  if (spec.strategy().personalized().has_trust()) {
    ASSIGN_OR_RETURN(mixed.trust, TrustOf(spec, round, updates, std::move(scores)));
    for (size_t i = 0; i < updates.size(); ++i) {
      for (size_t j = 0; j < updates.size(); ++j)
        weights[i][j] = mixed.trust[updates[i].client][updates[j].client];
    }
  }
  ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(out, last.layout()));
  ASSIGN_OR_RETURN(const std::vector<bool> written,
                   Mixer(spec, last, updates, std::move(weights), writer).Run());
  for (size_t tensor = 0; tensor < written.size(); ++tensor) {
    if (!written[tensor]) RETURN_IF_ERROR(CopyTensor(last, tensor, writer, tensor));
  }
  ASSIGN_OR_RETURN(mixed.digest, writer.Finish());
  return mixed;
}

}  // namespace regatta
