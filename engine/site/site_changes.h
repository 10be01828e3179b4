#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/stream.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// What a site's training has changed in the model, on its way to the integers of changes.h.
class SiteChanges {
 public:
  // `trained` gives the tensors of `model`, and `global` has their values before. With a null
  // `trained`, nothing has changed. InvalidArgument: a value is not finite, or is beyond the range.
  static absl::StatusOr<SiteChanges> Measure(const v1::JobSpec& job, const Layout& model,
                                             const std::vector<std::string_view>& global,
                                             const ChunkSource& trained);

  // The name of a floating buffer that has changed and is not sent. Empty if there is none.
  const std::string& withheld() const { return withheld_; }

  // The changes times `share`, as integers. Under differential privacy they are clipped, and under
  // secure aggregation they then get the site's noise.
  std::vector<uint32_t> Quantize(const v1::JobSpec& job, double share) const;

 private:
  Layout model_;
  std::vector<float> values_;
  std::string withheld_;
};

}  // namespace regatta
