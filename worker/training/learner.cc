#include "worker/training/learner.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <malloc.h>

#include <algorithm>

#include "common/base/status_macros.h"
#include "worker/training/autocast.h"
#include "worker/training/precision.h"
#include "worker/training/state.h"

namespace regatta {
namespace {

// As in PyTorch's GradScaler.
constexpr double kFirstLossScale = 65536;
constexpr double kStepsBeforeGrowth = 2000;

at::Tensor SummedLoss(const at::Tensor& logits, const at::Tensor& labels) {
  return at::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum);
}

void SeedDropout(at::Device device, uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

}  // namespace

void PrepareRuntime(int threads) {
  // Each step frees and allocates the same large tensors. Giving them back to the kernel in between
  // would cost a page fault for every 4 KiB of them.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  at::set_num_threads(threads);
  at::globalContext().setDeterministicCuDNN(true);
  // So that fp32 means fp32 on a GPU too.
  at::globalContext().setAllowTF32CuDNN(false);
}

absl::StatusOr<std::unique_ptr<Learner>> Learner::Create(const v1::JobSpec& spec,
                                                         const v1::DataSummary& data,
                                                         const v1::Device& device) {
  ASSIGN_OR_RETURN(std::string precision, ChoosePrecision(spec.precision(), device));
  const at::Device place = device.kind() == "cuda"
                               ? at::Device(at::kCUDA, static_cast<at::DeviceIndex>(device.index()))
                               : at::Device(at::kCPU);
  ASSIGN_OR_RETURN(std::unique_ptr<Model> model, MakeModel({spec, data, place}));
  return std::unique_ptr<Learner>(new Learner(spec, place, std::move(precision), std::move(model)));
}

Learner::Learner(v1::JobSpec spec, at::Device device, std::string precision,
                 std::unique_ptr<Model> model)
    : spec_(std::move(spec)),
      device_(device),
      precision_(std::move(precision)),
      model_(std::move(model)),
      optimizer_(spec_.optimizer(), model_->state()),
      scaling_(at::zeros({2}, at::kDouble)) {
  if (precision_ == "bf16") compute_type_ = at::kBFloat16;
  if (precision_ == "fp16") compute_type_ = at::kHalf;
  for (const NamedTensor& tensor : model_state()) {
    if (tensor.role == v1::TENSOR_ROLE_PARAMETER) parameters_.push_back(tensor.value);
  }
  ResetInnerState();
}

State Learner::LossScale() const {
  if (compute_type_ != at::kHalf) return {};
  return {{"inner/loss_scale", scaling_, v1::TENSOR_ROLE_INNER_STATE}};
}

State Learner::InnerState() const { return Joined(optimizer_state(), LossScale()); }

void Learner::ResetInnerState() {
  optimizer_.Reset();
  scaling_.zero_()[0] = kFirstLossScale;
}

void Learner::Anchor() {
  anchors_.clear();
  if (spec_.strategy().fedavg().proximal_mu() == 0) return;
  for (const at::Tensor& parameter : parameters_) anchors_.push_back(parameter.detach().clone());
}

template <typename Use>
void Learner::ForEachBatch(const Samples& samples, std::span<const uint32_t> indices,
                           Use use) const {
  // From pinned memory, the copy to a GPU overlaps with its work.
  const auto host = at::TensorOptions().pinned_memory(device_.is_cuda());
  while (!indices.empty()) {
    const auto part = indices.first(std::min<size_t>(indices.size(), spec_.micro_batch_size()));
    indices = indices.subspan(part.size());
    std::vector<int64_t> shape = {std::ssize(part)};
    const at::Tensor labels = at::empty(shape, host.dtype(at::kLong));
    shape.insert(shape.end(), samples.shape.begin(), samples.shape.end());
    const at::Tensor inputs = at::empty(shape, host);
    Gather(samples, part, spec_.data().normalize(), inputs.data_ptr<float>(),
           labels.data_ptr<int64_t>());
    use(Batch{inputs.to(device_, at::kFloat, /*non_blocking=*/true),
              labels.to(device_, at::kLong, /*non_blocking=*/true)});
  }
}

void Learner::HookParameters() {
  if (std::exchange(hooked_, true)) return;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    // A hook sees this pass's gradient before it is added to those of the earlier micro-batches.
    parameters_[i].register_hook([this, i](const at::Tensor& gradient) {
      const at::Tensor& earlier = parameters_[i].grad();
      if (sink_) sink_(i, earlier.defined() ? earlier.add(gradient) : gradient);
    });
  }
}

at::Tensor Learner::Accumulate(const Samples& samples, std::span<const uint32_t> indices,
                               uint64_t seed, double scale, const GradientSink& sink) {
  if (sink) HookParameters();
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  SeedDropout(device_, seed);
  at::Tensor total = at::zeros({}, at::TensorOptions(device_).dtype(at::kDouble));
  int64_t left = std::ssize(indices);
  ForEachBatch(samples, indices, [&](const Batch& batch) {
    left -= batch.labels.size(0);
    if (left == 0) sink_ = sink;
    at::Tensor loss;
    {
      const Autocast autocast(device_.type(), compute_type_);
      loss = SummedLoss(model_->Forward(batch.inputs, /*training=*/true), batch.labels);
    }
    loss.backward(loss.new_full({}, scale / static_cast<double>(indices.size())));
    total.add_(loss.detach());
  });
  sink_ = nullptr;
  return total;
}

// Where GradScaler skips a step that overflows, this repeats it at half the scale, so that every
// sample that is counted has been trained on.
at::Tensor Learner::ComputeScaledGradients(const Samples& samples,
                                           std::span<const uint32_t> indices, uint64_t seed) {
  double& scale = scaling_.data_ptr<double>()[0];
  double& steady_steps = scaling_.data_ptr<double>()[1];
  if (++steady_steps > kStepsBeforeGrowth) {
    scale *= 2;
    steady_steps = 0;
  }
  const auto finite = [](const at::Tensor& p) { return p.grad().isfinite().all().item<bool>(); };
  at::Tensor loss = Accumulate(samples, indices, seed, scale);
  while (scale > 1 && !std::ranges::all_of(parameters_, finite)) {
    scale /= 2;
    steady_steps = 0;
    loss = Accumulate(samples, indices, seed, scale);
  }
  for (const at::Tensor& parameter : parameters_) parameter.grad().div_(scale);
  return loss;
}

at::Tensor Learner::ComputeGradients(const Samples& samples, std::span<const uint32_t> indices,
                                     uint64_t seed, const GradientSink& sink) {
  if (compute_type_ != at::kHalf) return Accumulate(samples, indices, seed, 1, sink);
  at::Tensor loss = ComputeScaledGradients(samples, indices, seed);
  for (size_t i = 0; sink && i < parameters_.size(); ++i) sink(i, parameters_[i].grad());
  return loss;
}

at::Tensor Learner::Step(const Samples& samples, std::span<const uint32_t> indices, uint64_t seed) {
  at::Tensor loss = ComputeGradients(samples, indices, seed);
  ApplyGradients();
  return loss;
}

void Learner::ApplyGradients() {
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < anchors_.size(); ++i) {
    parameters_[i].grad().add_(parameters_[i].sub(anchors_[i]),
                               spec_.strategy().fedavg().proximal_mu());
  }
  optimizer_.Step();
}

Learner::Score Learner::Evaluate(const Samples& samples, std::span<const uint32_t> indices) {
  const c10::NoGradGuard no_grad;
  Score score;
  ForEachBatch(samples, indices, [&](const Batch& batch) {
    const at::Tensor logits = model_->Forward(batch.inputs, /*training=*/false);
    score.loss_sum += SummedLoss(logits, batch.labels).item<double>();
    score.correct += logits.argmax(1).eq(batch.labels).sum().item<int64_t>();
  });
  return score;
}

}  // namespace regatta
