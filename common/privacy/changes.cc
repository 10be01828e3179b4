#include "common/privacy/changes.h"

namespace regatta {
namespace {

// The range of an integer tensor, which is a counter such as BatchNorm's count of batches.
constexpr double kIntegerRange = 1 << 20;

}  // namespace

bool IsCovered(const v1::JobSpec& job, const TensorInfo& tensor) {
  if (!job.privacy().has_differential() || IsFloatingParameter(tensor)) return true;
  return IsFloating(tensor.dtype) && (IsVariance(tensor) || tensor.name.ends_with("running_mean"));
}

Layout LayoutOfChanges(const v1::JobSpec& job, const Layout& model) {
  uint64_t values = 0;
  for (const TensorInfo& tensor : model) values += IsCovered(job, tensor) ? tensor.Elements() : 0;
  return LayoutOfChanges(values);
}

double RangeOf(const v1::JobSpec& job, DType dtype) {
  const v1::Privacy& privacy = job.privacy();
  if (!IsFloating(dtype)) return kIntegerRange;
  return privacy.has_secure_aggregation() ? privacy.secure_aggregation().range()
                                          : privacy.differential().clip_norm();
}

}  // namespace regatta
