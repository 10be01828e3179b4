#include "coordinator/core/masked_sum.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/job/metric_sums.h"
#include "common/privacy/wide_numbers.h"

namespace regatta {
namespace {

// The allowance beyond the limits on a task's named figures. It covers Regatta's own figures, such
// as the samples and the loss, and the prefixes of the names.
constexpr size_t kOwnFigures = 16;

// Whether `shares` has exactly one share of `bytes` bytes for each slot in `wanted`, apart from
// `but`.
template <typename Map>
bool HasShares(const google::protobuf::Map<uint32_t, std::string>& shares, const Map& wanted,
               std::optional<uint32_t> but, size_t bytes) {
  return shares.size() == wanted.size() - (but ? 1 : 0) &&
         std::ranges::all_of(shares, [&](const auto& share) {
           return wanted.contains(share.first) && share.first != but &&
                  share.second.size() == bytes;
         });
}

}  // namespace

MaskedSum::MaskedSum(std::string name, const Answers& offers, std::vector<double> weights)
    : name_(std::move(name)), weights_(std::move(weights)) {
  std::map<std::pair<std::string, uint32_t>, size_t> holders;
  for (const auto& [slot, offer] : offers) {
    sites_.insert(slot);
    keys_[slot] = offer.keys();
    for (const auto& [figure, length] : offer.figures()) ++holders[{figure, length}];
  }
  for (const auto& [figure, count] : holders) {
    if (count == offers.size()) {
      shape_.insert(figure);
    } else {
      unshared_.push_back(figure.first);
    }
  }
}

absl::Status MaskedSum::CheckOffer(const v1::SumAnswer& answer) {
  const SummandShape shape(answer.figures().begin(), answer.figures().end());
  const auto is_short = [](const auto& figure) {
    return figure.first.size() <= kMaxMetricNameBytes + kOwnFigures;
  };
  if (shape.size() > kMaxMetrics + kOwnFigures || !std::ranges::all_of(shape, is_short) ||
      PackedBytes(shape) > kMaxSummands * kWideBytes)
    return absl::InvalidArgumentError("it has too many figures to sum under masks.");
  if (answer.keys().sealing().size() != kKeyBytes || answer.keys().masking().size() != kKeyBytes)
    return absl::InvalidArgumentError("its keys are not X25519's.");
  return absl::OkStatus();
}

v1::SumStep MaskedSum::StepFor(uint32_t slot) const {
  v1::SumStep step;
  if (stage_ == Stage::kShare) {
    step.mutable_share()->mutable_keys()->insert(keys_.begin(), keys_.end());
  } else if (stage_ == Stage::kSend) {
    v1::SumStep::Send& send = *step.mutable_send();
    for (const auto& [from, answer] : sharers_) {
      if (from != slot) (*send.mutable_sealed())[from] = answer.sealed().at(slot);
    }
    send.mutable_figures()->insert(shape_.begin(), shape_.end());
    send.mutable_weights()->Assign(weights_.begin(), weights_.end());
  } else {
    step.mutable_reveal()->mutable_survivors()->Assign(sites_.begin(), sites_.end());
  }
  return step;
}

absl::Status MaskedSum::Check(uint32_t slot, const v1::SumAnswer& answer) const {
  bool fits = answer.masked_figures().size() == PackedBytes(shape_);
  if (stage_ == Stage::kShare) fits = HasShares(answer.sealed(), keys_, slot, kSealedShareBytes);
  if (stage_ == Stage::kReveal) fits = HasShares(answer.revealed(), sharers_, {}, kKeyBytes);
  return fits ? absl::OkStatus() : absl::InvalidArgumentError("it does not fit its masked sum.");
}

absl::Status MaskedSum::Advance(const Answers& answers) {
  if (stage_ == Stage::kReveal) {
    std::map<uint32_t, SecretShares> revealed;
    for (const auto& [slot, answer] : answers)
      revealed[slot] = {answer.revealed().begin(), answer.revealed().end()};
    ASSIGN_OR_RETURN(masks_, RecoverMasks(name_, keys_, sites_, revealed));
    MaskFigures(masks_, packed_);
    total_ = UnpackSummands(packed_, shape_);
    stage_ = Stage::kOpen;
    return absl::OkStatus();
  }
  std::erase_if(sites_, [&](uint32_t slot) { return !answers.contains(slot); });
  if (stage_ == Stage::kShare) {
    sharers_ = answers;
    stage_ = Stage::kSend;
    return absl::OkStatus();
  }
  packed_.assign(PackedBytes(shape_), '\0');
  for (const auto& [slot, answer] : answers)
    AddWide(answer.masked_figures(), /*subtract=*/false, packed_);
  stage_ = Stage::kReveal;
  return absl::OkStatus();
}

}  // namespace regatta
