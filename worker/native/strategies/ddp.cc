#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <numeric>

#include "common/base/status_macros.h"
#include "engine/mesh/outer_steps.h"
#include "worker/native/strategies/buffer_mean.h"
#include "worker/native/strategies/mesh_strategy.h"
#include "worker/native/training/state.h"

namespace regatta {
namespace {

// As in PyTorch: a small first bucket starts the overlap early.
constexpr int64_t kFirstBucketValues = (1 << 20) / sizeof(float);
constexpr int64_t kBucketValues = (25 << 20) / sizeof(float);

// Gradients go into buckets as the backward pass makes them, last layer first, and each bucket is
// summed while the pass goes on. A rank's mean gradient is weighted by its samples, so the result
// is the mean over all samples whatever the shares.
//
// The host waits for a GPU only once in a step: when Train reads the loss, after the backward pass.
// Everything else that the vote needs is on its way to the host by then, or comes with the sums.
class Ddp final : public MeshStrategy {
 public:
  Ddp(const Plan& plan, Learner& learner)
      : learner_(learner),
        batch_size_(plan.job().batch_size()),
        model_(WithCopiedBuffers(learner.model_state())),
        loss_scale_(CopyToHost(learner.loss_scale().state())),
        buffers_(learner.model_state(), model_),
        places_(learner.parameters().size()) {
    for (size_t i = places_.size(); i-- > 0;) {
      if (buckets_.empty() ||
          buckets_.back().size >= (buckets_.size() == 1 ? kFirstBucketValues : kBucketValues)) {
        buckets_.emplace_back();
      }
      places_[i] = {.bucket = buckets_.size() - 1, .offset = buckets_.back().size};
      buckets_.back().size += learner.parameters()[i].numel();
      ++buckets_.back().parameters;
    }
  }

  absl::Status Step(const RoundContext& round) override {
    Group& group = round.group;
    ClearBuckets(group);

    // The forward and the backward pass, if this rank has a batch.
    TrainingWork share = round.Share();
    share.step = [&](const Selection& batch) {
      weight_ = static_cast<double>(batch.indices.size()) / batch_size_;
      at::Tensor loss = learner_.ComputeGradients(batch, [&](size_t i, const at::Tensor& gradient) {
        Slot(i).copy_(gradient);
        Filled(i, group);
      });
      buffers_.BeginReading();
      return loss;
    };
    v1::Contribution work;
    RETURN_IF_ERROR(AddTraining(Train(learner_, std::move(share), round.control), work));

    // The rest of the exchange, and the vote.
    RETURN_IF_ERROR(round.session.BeginSync());
    SendTheRest(work.samples(), group);
    RETURN_IF_ERROR(group.Await());
    summed_ = true;
    if (!IsFinite(totals_) || !buffers_.Finite())
      return NotFinite(/*own_fault=*/!IsFinite(group.size() > 1 ? own_total_ : totals_));
    const std::span<const float> squares(totals_.data_ptr<float>(), buckets_.size());
    AddJoinedNorm(batch_size_ * std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0)),
                  round.session.rank(), work);
    work.set_bytes_sent(group.TakeBytesSent());
    ASSIGN_OR_RETURN(const Replica::Apply commit, round.session.Commit(std::move(work)));
    if (commit.samples == 0) return absl::OkStatus();

    // The optimiser's step, on the mean gradient.
    const double to_mean = batch_size_ / commit.weight;
    for (const Bucket& bucket : buckets_) {
      if (to_mean != 1) bucket.values.mul_(to_mean);
    }
    for (size_t i = 0; i < places_.size(); ++i) learner_.parameters()[i].mutable_grad() = Slot(i);
    learner_.ApplyGradients();
    buffers_.Apply(commit.samples);
    // All the ranks go on with the lowest loss scale that any of them needed.
    for (const NamedTensor& scale : loss_scale_) scale.value.copy_(negated_scale_.neg());
    CopyValues(loss_scale_, learner_.loss_scale().state());
    return absl::OkStatus();
  }

  State Committed() const override {
    const State stepped = Joined(Joined(model_, learner_.optimizer().state()), loss_scale_);
    return Joined(stepped, learner_.UseState());
  }

  void Rewind() override {
    buffers_.Rewind();
    CopyValues(loss_scale_, learner_.loss_scale().state());
  }

 private:
  struct Bucket {
    int64_t size = 0;
    size_t parameters = 0;
    size_t missing = 0;
    at::Tensor values;
  };
  struct Place {
    size_t bucket = 0;
    int64_t offset = 0;
    bool filled = false;
  };

  void ClearBuckets(Group& group) {
    for (Bucket& bucket : buckets_) {
      // After a failed step the buckets get new memory, since an abandoned group may still write to
      // the old.
      if (!summed_) bucket.values = at::empty({bucket.size}, learner_.device());
      bucket.missing = bucket.parameters;
    }
    summed_ = false;
    for (Place& place : places_) place.filled = false;
    launched_ = 0;
    // The use of parameters is reset here too, because this rank may have no batch.
    if (ParameterUse* use = learner_.parameter_use()) use->BeginStep();
    if (group.size() > 1) own_total_ = at::zeros({}, learner_.device());
    totals_ = at::zeros({std::ssize(buckets_)},
                        at::TensorOptions().pinned_memory(learner_.device().is_cuda()));
    group.TakeBytesSent();
  }

  // Sends the buckets that the backward pass has not filled, and then the buffers, the use of
  // parameters and the loss scale.
  void SendTheRest(uint64_t own_samples, Group& group) {
    for (size_t i = 0; i < places_.size(); ++i) {
      if (places_[i].filled) continue;
      Slot(i).zero_();
      Filled(i, group);
    }
    buffers_.Exchange(static_cast<double>(own_samples), group);
    if (const ParameterUse* use = learner_.parameter_use())
      group.AllReduce(use->used(), Reduction::kMax);
    for (const NamedTensor& own : learner_.loss_scale().state()) {
      negated_scale_ = own.value.neg();
      group.AllReduce(negated_scale_, Reduction::kMax);
    }
  }

  // Parameter i's place in its bucket. It has the parameter's own strides, which the fused
  // optimisers need.
  at::Tensor Slot(size_t i) const {
    const at::Tensor& values = buckets_[places_[i].bucket].values;
    const at::Tensor& parameter = learner_.parameters()[i];
    return values.as_strided(parameter.sizes(), parameter.strides(), places_[i].offset);
  }

  // Every rank must launch the buckets in the same order.
  void Filled(size_t i, Group& group) {
    places_[i].filled = true;
    --buckets_[places_[i].bucket].missing;
    for (; launched_ < buckets_.size() && buckets_[launched_].missing == 0; ++launched_) {
      const at::Tensor& values = buckets_[launched_].values;
      if (weight_ != 1) values.mul_(weight_);
      if (group.size() > 1) own_total_.add_(values.dot(values));
      group.AllReduce(values);
      group.Then(values.device(), [values, total = totals_[static_cast<int64_t>(launched_)]] {
        total.copy_(values.dot(values), /*non_blocking=*/true);
      });
    }
  }

  Learner& learner_;
  double batch_size_;
  // The committed model and loss scale. An attempt changes no parameter, so the parameters are the
  // live tensors.
  State model_;
  State loss_scale_;
  BufferMean buffers_;
  std::vector<Bucket> buckets_;
  // One entry for each parameter.
  std::vector<Place> places_;
  size_t launched_ = 0;
  double weight_ = 1;
  // The sum of the squares of this rank's gradients. Squares are checked because an optimiser takes
  // them too. A sum is finite only if all its terms are, and is the quickest way to ask.
  at::Tensor own_total_;
  // On the host: the sum of squares of each bucket, once the bucket is summed over the ranks.
  at::Tensor totals_;
  at::Tensor negated_scale_;
  bool summed_ = false;
};

}  // namespace

std::unique_ptr<MeshStrategy> MakeDdp(const Plan& plan, Learner& learner) {
  return std::make_unique<Ddp>(plan, learner);
}

}  // namespace regatta
