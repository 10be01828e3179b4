#pragma once

#include <vector>

#include "common/job/plan.h"
#include "common/numeric/codec.h"
#include "engine/mesh/host_group.h"

namespace regatta {

// The global model of `local_sgd` and `diloco` in a mesh, and how a round changes it. The replicas'
// changes are weighted and summed, and the mean is taken off the model or given to the outer
// optimiser. This uses the same code as the hub, so every device ends with the same bytes. Floating
// buffers take the weighted mean, and integer ones the maximum.
//
// Invariant: only Apply changes what is committed, so Exchange can be repeated with another group.
class OuterSteps {
 public:
  // The training behind a replica's change, from which its weight follows.
  struct Share {
    uint64_t samples = 0;
    // The number of rows in a site's own data.
    uint64_t rows = 0;
    double weight_per_sample = 1;
  };

  // The model's values are yet to be written, and the outer optimiser's are zero.
  OuterSteps(const Plan& plan, const Layout& model);

  // The model's tensors, and then the outer optimiser's. The caller may write to them.
  const Layout& layout() const { return layout_; }
  const std::vector<HostBytes>& values() const { return values_; }
  // Takes the tensors of that layout, which are in its order. FailedPrecondition if they differ.
  absl::Status Load(const TensorSource& committed);

  // Sums the ranks' changes to the model, and gives this rank's weight. InvalidArgument if this
  // rank's change is not finite. Unavailable if the sum is not finite, or the group has failed.
  absl::StatusOr<double> Exchange(const TensorSource& trained, const Share& share,
                                  HostGroup& group);
  // Commits round `round` from that sum. After an error, the values are of no use.
  absl::Status Apply(double all_weight, uint64_t round);

 private:
  // A tensor of the model, and where it lies among those that are exchanged with it.
  struct Part {
    size_t tensor = 0;
    size_t offset = 0;
    // For a parameter: the index of its first tensor of the outer optimiser's state.
    size_t state = 0;
  };

  absl::StatusOr<double> OwnWeight(const Share& share, HostGroup& group) const;
  // `Real` is the type of the sum.
  template <typename Real>
  absl::Status SumChanges(const TensorSource& trained, double weight, HostGroup& group);
  absl::Status CombineBuffers(const TensorSource& trained, double weight, HostGroup& group);
  void Step(const Part& part, double to_mean, uint64_t round) const;

  Codec codec_;
  bool local_;
  // Weights are divided by this, which keeps the sum near the size of the changes.
  double usual_weight_;
  std::optional<v1::OuterOptimizer> outer_;
  size_t states_per_parameter_ = 0;
  Layout layout_;
  std::vector<HostBytes> values_;

  std::vector<Part> parameters_;
  std::vector<Part> floating_buffers_;
  std::vector<Part> integer_buffers_;
  // How many values the parameters and the floating buffers have, and how many bytes the integer
  // buffers have.
  size_t parameter_values_ = 0;
  size_t floating_values_ = 0;
  size_t integer_bytes_ = 0;
  DType sum_type_ = DType::kF32;
  // The results of Exchange. `integers_` has the integer buffers of every rank.
  HostBytes sum_;
  HostBytes buffer_sums_;
  HostBytes integers_;
  // The error of compression, which is sent with the next round: as of the last commit, and as of
  // the last Exchange.
  HostBytes unsent_;
  HostBytes next_unsent_;
};

// The zeros that the outer optimiser of a mesh begins with. Empty for any other job.
TensorSource FirstOuterState(const Plan& plan, const Layout& model);

inline absl::Status NotFinite(bool own_fault) {
  return own_fault ? absl::InvalidArgumentError(
                         "its update holds NaN or infinity. A lower learning rate may help.")
                   : absl::UnavailableError("the sum of the updates holds NaN or infinity");
}

}  // namespace regatta
