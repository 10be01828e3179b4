#include "coordinator/aggregation/private_mean.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/job/privacy_budget.h"
#include "common/privacy/changes.h"

namespace regatta {

PrivateMean::PrivateMean(const v1::JobSpec& job, std::vector<TensorReader*> uploads,
                         const Opening& opening)
    : job_(job), uploads_(std::move(uploads)), shares_(opening.shares), masker_(opening.masks) {
  if (!job.privacy().has_secure_aggregation())
    noise_.emplace(NoiseDeviation(job) * EqualShare(job) / shares_);
}

absl::Status PrivateMean::Next(const TensorInfo& tensor, std::span<double> changes) {
  std::ranges::fill(changes, 0);
  if (!IsCovered(job_, tensor) || shares_ <= 0) return absl::OkStatus();
  own_.resize(changes.size());
  sum_.assign(changes.size(), 0);
  for (TensorReader* upload : uploads_) {
    RETURN_IF_ERROR(
        upload->Read(0, {reinterpret_cast<char*>(own_.data()), own_.size() * sizeof(uint32_t)})
            .status());
    for (size_t i = 0; i < sum_.size(); ++i) sum_[i] += own_[i];
  }
  masker_.Apply(sum_);
  const double step = 1 / (StepsPerUnit(job_, tensor.dtype) * shares_);
  for (size_t i = 0; i < sum_.size(); ++i) changes[i] = static_cast<int32_t>(sum_[i]) * step;
  for (size_t i = 0; noise_ && i < changes.size(); ++i) changes[i] += noise_->Next();
  return absl::OkStatus();
}

}  // namespace regatta
