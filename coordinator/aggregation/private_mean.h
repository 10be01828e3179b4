#pragma once

#include <optional>
#include <span>
#include <vector>

#include "common/privacy/masks.h"
#include "common/tensor/tensor_file.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// What turns a private round's uploads into the mean of its changes.
struct Opening {
  // These cancel the masks that are left in the sum of the uploads. They are never stored.
  std::vector<Mask> masks;
  // What the sum is divided by: the sum of the sites' shares.
  double shares = 1;
};

// Reads the mean change from a private round's uploads, a block at a time and in the order of the
// model. Without secure aggregation, this is where the noise of differential privacy is added.
class PrivateMean {
 public:
  // `job` and the uploads must outlive it.
  PrivateMean(const v1::JobSpec& job, std::vector<TensorReader*> uploads, const Opening& opening);

  // Reads the next values of the tensor's mean change. They are zero if sites do not send that
  // tensor.
  absl::Status Next(const TensorInfo& tensor, std::span<double> changes);

 private:
  const v1::JobSpec& job_;
  std::vector<TensorReader*> uploads_;
  double shares_;
  ChangeMasker masker_;
  std::optional<Noise> noise_;
  std::vector<uint32_t> own_;
  std::vector<uint32_t> sum_;
};

}  // namespace regatta
