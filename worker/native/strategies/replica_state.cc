#include "worker/native/strategies/replica_state.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "worker/native/training/state.h"

namespace regatta {
namespace {

// Its square is the largest float.
constexpr double kLargestLoss = 1.8e19;

uint32_t CrcOf(const State& state) {
  uint32_t crc = 0;
  for (const NamedTensor& tensor : state) {
    const State host = OnHost({tensor});
    crc = Crc32({BytesOf(host[0]).data(), BytesOf(host[0]).size()}, crc);
  }
  return crc;
}

Remedy RemedyOf(const State& host) {
  Remedy remedy{
      .course = {}, .layout = LayoutOf(host), .bytes = {}, .owner = std::make_shared<State>(host)};
  for (const NamedTensor& tensor : host) remedy.bytes.push_back(BytesOf(tensor));
  return remedy;
}

}  // namespace

ReplicaState::ReplicaState(v1::JobSpec spec, v1::DataSummary data, Learner& learner, bool lone)
    : spec_(std::move(spec)),
      data_(std::move(data)),
      learner_(learner),
      lone_(lone),
      strategy_(MakeStrategy()) {}

std::unique_ptr<MeshStrategy> ReplicaState::MakeStrategy() const {
  if (lone_) return MakeLoneSteps(learner_);
  if (IsSharded(spec_)) return MakeFsdp(spec_, learner_);
  return spec_.strategy().has_ddp() ? MakeDdp(spec_, learner_) : MakeLocalSteps(spec_, learner_);
}

uint32_t ReplicaState::Digest() const {
  State shared = strategy_->Committed();
  std::erase_if(shared, [](const NamedTensor& t) { return t.role == v1::TENSOR_ROLE_INNER_STATE; });
  return CrcOf(shared);
}

absl::StatusOr<Bundle> ReplicaState::Beginning(const std::optional<Bundle>& weights) {
  const Layout model = LayoutOf(learner_.model_state());
  std::vector<size_t> given;
  if (weights) {
    ASSIGN_OR_RETURN(given, MatchTensors(*weights, model));
  }
  std::map<std::string, at::Tensor> held;
  for (const NamedTensor& tensor : strategy_->Committed()) held[tensor.name] = tensor.value;
  const Layout layout = strategy_->CheckpointLayout();
  return Bundle{layout, [=, this](size_t i) -> absl::StatusOr<at::Tensor> {
                  const State& state = learner_.model_state();
                  if (weights && i < given.size()) {
                    ASSIGN_OR_RETURN(const at::Tensor value, weights->read(given[i]));
                    return value.to(state[i].value.scalar_type());
                  }
                  if (const auto own = held.find(layout[i].name); own != held.end()) {
                    return own->second.detach().cpu().contiguous();
                  }
                  if (i >= state.size()) return AllocateOnHost({layout[i]})[0].value.zero_();
                  return learner_.model().Initial(std::ranges::count(
                      std::span(state).first(i), v1::TENSOR_ROLE_PARAMETER, &NamedTensor::role));
                }};
}

absl::Status ReplicaState::Load(const Bundle& tensors, internal::TrackerState course,
                                Group& group) {
  Forget();
  strategy_.reset();
  strategy_ = MakeStrategy();
  const absl::Status loaded = strategy_->Load(tensors, group);
  if (absl::IsFailedPrecondition(loaded)) {
    return Prefixed("the job's model does not fit this worker's", loaded);
  }
  RETURN_IF_ERROR(loaded);
  course_ = std::make_unique<ProgressTracker>(spec_, data_, std::move(course));
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> ReplicaState::Save(const Path& path, Group& group) {
  if (path.empty()) {
    RETURN_IF_ERROR(strategy_->Save(nullptr, group));
    return 0;
  }
  ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(path, strategy_->CheckpointLayout()));
  const auto write = [&](size_t tensor, const at::Tensor& value) {
    const State host = OnHost({{"", value}});
    return writer.Append(tensor, {BytesOf(host[0]).data(), BytesOf(host[0]).size()});
  };
  RETURN_IF_ERROR(strategy_->Save(write, group));
  return writer.Finish();
}

BatchPlan ReplicaState::PlanShare(const v1::Attempt& attempt, const std::string& worker,
                                  const SampleSource& source) const {
  const uint64_t round = course_->progress().round();
  const uint64_t rows = source.stream.epoch_size();
  if (!StepsTogether(spec_)) {
    return IsLocal(spec_) ? FixedPlan(spec_, round, round + 1, rows)
                          : RangesPlan(course_->ShareOf(attempt, worker), spec_.batch_size());
  }
  // The share is one batch, whatever its size.
  return RangesPlan(IsLocal(spec_) ? Ranges{SiteShare(spec_, data_.train_samples(), rows, round)}
                                   : course_->ShareOf(attempt, worker),
                    std::numeric_limits<uint32_t>::max());
}

absl::Status ReplicaState::Train(SampleSource& source, BatchPlan plan, const LoopControl& control,
                                 Group& group, v1::Contribution& work) {
  const v1::MeshProgress& progress = course_->progress();
  const StepSpan steps =
      StepsOf(spec_, {data_.train_samples(), progress.round(), progress.samples()},
              progress.round() + 1, source.stream.epoch_size());
  TrainingWork share{source, std::move(plan), steps};
  share.gather_ahead = StepsTogether(spec_) && !lone_;
  ASSIGN_OR_RETURN(const v1::TaskResult done, strategy_->Train(std::move(share), control, group));
  // A gradient overflows an optimiser long before the loss does. Under `fsdp`, only the loss tells
  // whose samples did that.
  if (!std::isfinite(done.loss_sum()) || std::abs(done.loss_sum()) > kLargestLoss)
    return NotFinite(/*own_fault=*/true);
  work.set_samples(work.samples() + done.samples());
  work.set_loss_sum(work.loss_sum() + done.loss_sum());
  work.set_precision(done.precision());
  if (done.samples() > 0) {
    work.set_busy_seconds(work.busy_seconds() +
                          static_cast<double>(done.samples()) / done.samples_per_second());
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Contribution> ReplicaState::Review(const v1::Attempt& attempt,
                                                      const Samples& test,
                                                      const LoopControl& control, Group& group) {
  ASSIGN_OR_RETURN(
      const v1::TaskResult score,
      strategy_->Evaluate(learner_, {test, course_->TestShareOf(attempt, group.rank())}, control,
                          group));
  v1::Contribution part;
  part.set_samples(score.samples());
  part.set_loss_sum(score.loss_sum());
  if (score.has_correct()) part.set_correct(score.correct());
  part.set_digest(Digest());
  return part;
}

absl::StatusOr<bool> ReplicaState::Commit(const v1::Attempt& attempt, const v1::Verdict& verdict,
                                          absl::Duration elapsed) {
  // If the strategy fails, no version is held.
  std::unique_ptr<ProgressTracker> course = std::move(course_);
  uint64_t samples = 0;
  for (const v1::Contribution& part : verdict.contributions()) samples += part.samples();
  if (!course->reviewing() && samples > 0) {
    RETURN_IF_ERROR(strategy_->Apply(samples, course->progress().round() + 1));
  }
  course_ = std::move(course);
  return course_->Commit(attempt, verdict, elapsed, absl::Now());
}

absl::Status ReplicaState::SettleLoss() {
  if (!lone_) return absl::OkStatus();
  const absl::Time start = MonotonicNow();
  ASSIGN_OR_RETURN(const double loss_sum, strategy_->TakeLateLoss());
  course_->AddLateLoss(loss_sum, MonotonicNow() - start);
  return absl::OkStatus();
}

Remedy ReplicaState::Share() const {
  Remedy remedy = RemedyOf(OnHost(strategy_->Committed()));
  remedy.course = course_->state().SerializeAsString();
  return remedy;
}

absl::Status ReplicaState::Heal(const std::function<absl::Status(Remedy&)>& receive, Group& group) {
  State host = AllocateOnHost(LayoutOf(strategy_->Committed()));
  Remedy remedy = RemedyOf(host);
  RETURN_IF_ERROR(receive(remedy));
  internal::TrackerState course;
  if (!course.ParseFromString(remedy.course))
    return absl::UnavailableError("its peer's state arrived damaged");
  return Load(BundleOf(std::move(host)), std::move(course), group);
}

}  // namespace regatta
