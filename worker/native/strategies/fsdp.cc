#include <ATen/ops/scalar_tensor.h>

#include <cmath>
#include <map>

#include "common/base/status_macros.h"
#include "engine/mesh/outer_steps.h"
#include "worker/native/strategies/buffer_mean.h"
#include "worker/native/strategies/mesh_strategy.h"
#include "worker/native/strategies/shards.h"

namespace regatta {
namespace {

// A GPU's waits are measured by its own clock, so they can come out a little above the host's
// total.
constexpr double kLeastOwnShare = 0.001;

absl::StatusOr<int64_t> Largest(int64_t own, Group& group) {
  const at::Tensor value = at::scalar_tensor(own, at::kLong);
  group.AllReduce(value, Reduction::kMax);
  RETURN_IF_ERROR(group.Await());
  return value.item<int64_t>();
}

ShardLevel LevelOf(const v1::JobSpec& spec) {
  const std::string& shard = spec.strategy().fsdp().shard();
  if (shard == "optimizer") return ShardLevel::kOptimizer;
  return shard == "gradients" ? ShardLevel::kGradients : ShardLevel::kFull;
}

// The steps of `ddp`, with each rank stepping one shard of every block. Its checkpoints are those
// of `ddp` too, and are read and written a block at a time.
class Fsdp final : public MeshStrategy {
 public:
  Fsdp(const v1::JobSpec& spec, Learner& learner)
      : spec_(spec),
        learner_(learner),
        model_(WithCopiedBuffers(learner.model_state())),
        buffers_(learner.model_state(), model_),
        memories_(Optimizer::MemoryNames(spec.optimizer())) {
    learner.optimizer() = Optimizer(spec.optimizer(), {});
    for (const NamedTensor& tensor : model_) {
      if (tensor.role == v1::TENSOR_ROLE_PARAMETER) names_.push_back(tensor.name);
    }
  }

  State Committed() const override {
    State whole = model_;
    std::erase_if(whole, [](const NamedTensor& t) { return t.role == v1::TENSOR_ROLE_PARAMETER; });
    whole.push_back(learner_.optimizer().state()[0]);
    return Joined(Joined(whole, learner_.loss_scale().state()), learner_.UseState());
  }

  Layout CheckpointLayout() const override {
    State all = Joined(model_, {learner_.optimizer().state()[0]});
    for (size_t kind = 1; kind <= memories_.size(); ++kind) {
      for (size_t i = 0; i < names_.size(); ++i) {
        all.push_back({NameOf(kind, i), learner_.parameters()[i], v1::TENSOR_ROLE_INNER_STATE});
      }
    }
    return LayoutOf(Joined(Joined(all, learner_.loss_scale().state()), learner_.UseState()));
  }

  absl::Status Load(const Bundle& checkpoint, Group& group) override {
    ASSIGN_OR_RETURN(const std::vector<size_t> matches,
                     MatchTensors(checkpoint, CheckpointLayout()));
    const std::map<std::string, size_t> places = Places();
    const auto read = [&](const std::string& name) {
      return checkpoint.read(matches[places.at(name)]);
    };
    shards_ = std::make_unique<Shards>(learner_.model(), LevelOf(spec_),
                                       learner_.precision() != "fp32", group);
    learner_.optimizer() = Optimizer(spec_.optimizer(), shards_->AsParameters());
    if (ParameterUse* use = learner_.parameter_use()) use->Place(shards_->Pieces());
    for (const NamedTensor& tensor : Committed()) {
      ASSIGN_OR_RETURN(const at::Tensor value, read(tensor.name));
      tensor.value.copy_(value);
    }
    Rewind();
    return ForEachSharded([&](const Sharded& part) -> absl::Status {
      for (size_t i = 0; i < part.names.size(); ++i) {
        ASSIGN_OR_RETURN(const at::Tensor value, read(part.names[i]));
        part.block.KeepOwnPart(i, value, part.values);
      }
      return absl::OkStatus();
    });
  }

  absl::Status Save(const Sink& sink, Group& group) override {
    const std::map<std::string, size_t> places = Places();
    for (const NamedTensor& tensor : sink ? Committed() : State()) {
      RETURN_IF_ERROR(sink(places.at(tensor.name), tensor.value));
    }
    return ForEachSharded([&](const Sharded& part) -> absl::Status {
      ASSIGN_OR_RETURN(const std::vector<at::Tensor> values,
                       part.block.Assemble(part.values, group));
      for (size_t i = 0; sink && i < values.size(); ++i) {
        RETURN_IF_ERROR(sink(places.at(part.names[i]), values[i]));
      }
      return absl::OkStatus();
    });
  }

  // Only the buffers are rewound, because an aborted attempt ends a sharded mesh.
  void Rewind() override { buffers_.Rewind(); }

  absl::Status Step(const RoundContext& round) override {
    Group& group = round.group;
    group.TakeBytesSent();
    const absl::Duration waited = group.Waited();

    // The passes, in which a rank without a batch still lends its shards.
    TrainingWork share = round.Share();
    share.step = [&](const Selection& batch) { return SumGradients(batch, group); };
    v1::Contribution work;
    RETURN_IF_ERROR(AddTraining(Train(learner_, std::move(share), round.control), work));
    if (work.samples() == 0)
      RETURN_IF_ERROR(SumGradients({round.source.samples, {}}, group).status());
    // The ranks keep in step, so only the time between this rank's waits tells its speed.
    const double own = work.busy_seconds() - absl::ToDoubleSeconds(group.Waited() - waited);
    work.set_busy_seconds(std::max(own, work.busy_seconds() * kLeastOwnShare));

    // The exchange of everything but the gradients, and the vote.
    RETURN_IF_ERROR(round.session.BeginSync());
    buffers_.Exchange(static_cast<double>(work.samples()), group);
    if (const ParameterUse* use = learner_.parameter_use())
      group.AllReduce(use->used(), Reduction::kMax);
    RETURN_IF_ERROR(group.Await());
    if (!std::isfinite(Norm()) || !buffers_.Finite()) return NotFinite(/*own_fault=*/false);
    AddJoinedNorm(Norm() / weight(), round.session.rank(), work);
    work.set_bytes_sent(group.TakeBytesSent());
    ASSIGN_OR_RETURN(const Replica::Apply commit, round.session.Commit(std::move(work)));
    if (commit.samples == 0) return absl::OkStatus();

    // The optimiser's step on this rank's shards.
    const double to_mean = 1 / (weight() * commit.weight);
    learner_.optimizer().ScaleGradients(at::scalar_tensor(to_mean));
    learner_.ApplyGradients(at::scalar_tensor(Norm() * to_mean, at::kDouble));
    for (ShardedBlock& block : shards_->blocks()) block.Invalidate();
    buffers_.Apply(commit.samples);
    return absl::OkStatus();
  }

  absl::StatusOr<v1::TaskResult> Evaluate(Learner& learner, const EvaluationWork& work,
                                          const LoopControl& control, Group& group) override {
    int64_t passes = 0;
    shards_->BeginEvaluation();
    EvaluationWork in_step = work;
    in_step.score = [&](const Selection& batch) -> absl::StatusOr<Learner::Score> {
      ASSIGN_OR_RETURN(passes, Largest(learner.PassesFor(batch), group));
      return learner.Evaluate(batch, passes, shards_.get());
    };
    ASSIGN_OR_RETURN(v1::TaskResult result, regatta::Evaluate(learner, in_step, control));
    // Ranks with more to evaluate still need this rank's shards.
    do {
      RETURN_IF_ERROR(in_step.score({work.samples, {}}).status());
    } while (passes > 0);
    return result;
  }

 private:
  // This rank's part of a block's parameters, or of one of the optimiser's state tensors for them.
  struct Sharded {
    const ShardedBlock& block;
    at::Tensor values;
    std::vector<std::string> names = {};
  };

  // Kind 0 is the parameter itself. Later kinds are the optimiser's state tensors, in the order of
  // `memories_`.
  std::string NameOf(size_t kind, size_t parameter) const {
    return kind == 0 ? names_[parameter]
                     : Optimizer::StateName(memories_[kind - 1], names_[parameter]);
  }

  std::map<std::string, size_t> Places() const {
    std::map<std::string, size_t> places;
    for (const TensorInfo& tensor : CheckpointLayout()) places.emplace(tensor.name, places.size());
    return places;
  }

  absl::Status ForEachSharded(const std::function<absl::Status(const Sharded&)>& visit) const {
    const std::vector<Model::Block>& blocks = learner_.model().blocks();
    const State& remembered = learner_.optimizer().state();
    for (size_t kind = 0; kind <= memories_.size(); ++kind) {
      for (size_t b = 0; b < blocks.size(); ++b) {
        const ShardedBlock& block = shards_->blocks()[b];
        Sharded part{block, kind == 0 ? block.shard()
                                      : remembered[1 + (kind - 1) * blocks.size() + b].value};
        for (size_t i = blocks[b].begin; i < blocks[b].end; ++i)
          part.names.push_back(NameOf(kind, i));
        RETURN_IF_ERROR(visit(part));
      }
    }
    return absl::OkStatus();
  }

  // The weight of each sample's loss.
  double weight() const { return learner_.loss_scale().value() / spec_.batch_size(); }

  // The norm of the gradient as it was summed, before it is scaled to a mean.
  double Norm() const {
    return squared_norm_ ? std::sqrt(squared_norm_->value().item<double>()) : 0;
  }

  // Every rank sees the same norm, so all repeat a step that overflows, and keep the same scale.
  absl::StatusOr<at::Tensor> SumGradients(const Selection& batch, Group& group) {
    ASSIGN_OR_RETURN(const int64_t passes, Largest(learner_.PassesFor(batch), group));
    learner_.loss_scale().BeginStep();
    for (Mode mode = Mode::kTrain;; mode = Mode::kRepeat) {
      for (ShardedBlock& block : shards_->blocks()) block.ZeroGradient();
      ASSIGN_OR_RETURN(at::Tensor loss,
                       learner_.Accumulate(batch, passes, mode, weight(), shards_.get()));
      RETURN_IF_ERROR(shards_->Settle());
      const at::Tensor square = learner_.optimizer().GradientNorm().square();
      group.AllReduce(square);
      RETURN_IF_ERROR(group.Follow(group.ticket()));
      squared_norm_.emplace(square);
      buffers_.BeginReading();
      RETURN_IF_ERROR(group.Await());
      LossScale& scale = learner_.loss_scale();
      if (!scale.used() || std::isfinite(Norm()) || !scale.Shrink()) return loss;
    }
  }

  v1::JobSpec spec_;
  Learner& learner_;
  // The model's state, with the buffers as committed.
  State model_;
  BufferMean buffers_;
  std::vector<std::string> memories_;
  // The parameters' names.
  std::vector<std::string> names_;
  std::unique_ptr<Shards> shards_;
  std::optional<Readback> squared_norm_;
};

}  // namespace

std::unique_ptr<MeshStrategy> MakeFsdp(const Plan& plan, Learner& learner) {
  return std::make_unique<Fsdp>(plan.job(), learner);
}

}  // namespace regatta
