#include "engine/mesh/outer_steps.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/numeric/outer_optimizer.h"
#include "engine/mesh/compressed_sum.h"

namespace regatta {
namespace {

constexpr size_t kBlockValues = 1 << 12;

// `count` values of a tensor, from `begin` on.
std::span<char> BlockOf(const HostBytes& tensor, DType type, size_t begin, size_t count) {
  return tensor.bytes.subspan(begin * ElementSize(type), count * ElementSize(type));
}

void WidenBlock(const HostBytes& tensor, DType type, size_t begin, std::span<double> out) {
  const std::span<char> block = BlockOf(tensor, type, begin, out.size());
  Widen(type, {block.data(), block.size()}, out);
}

// out = (global - trained) * factor, rounded to `Real` at each step.
template <typename Real>
void WeighChange(DType type, const HostBytes& global, const HostBytes& trained, Real factor,
                 std::span<Real> out) {
  if (ElementSize(type) == sizeof(Real)) {
    const std::span<Real> before = global.As<Real>();
    const std::span<Real> after = trained.As<Real>();
    for (size_t i = 0; i < out.size(); ++i) out[i] = (before[i] - after[i]) * factor;
    return;
  }
  std::vector<double> before(kBlockValues);
  std::vector<double> after(kBlockValues);
  for (size_t begin = 0; begin < out.size(); begin += kBlockValues) {
    const size_t count = std::min(kBlockValues, out.size() - begin);
    WidenBlock(global, type, begin, std::span(before).first(count));
    WidenBlock(trained, type, begin, std::span(after).first(count));
    for (size_t i = 0; i < count; ++i)
      out[begin + i] = static_cast<Real>(before[i] - after[i]) * factor;
  }
}

}  // namespace

OuterSteps::OuterSteps(const Plan& plan, const Layout& model)
    : codec_(CodecOf(plan.job())),
      local_(IsLocal(plan.job())),
      usual_weight_(static_cast<double>(plan.sync_every) * plan.job().batch_size()),
      outer_(plan.outer_optimizer),
      layout_(model) {
  const std::vector<std::string> states = OuterStateNames(outer_.value_or(v1::OuterOptimizer()));
  states_per_parameter_ = states.size();
  for (size_t i = 0; i < model.size(); ++i) {
    const TensorInfo& tensor = model[i];
    if (tensor.role == v1::TENSOR_ROLE_FROZEN) continue;
    if (!IsFloating(tensor.dtype)) {
      integer_buffers_.push_back({i, integer_bytes_});
      integer_bytes_ += tensor.Bytes();
    } else if (tensor.role == v1::TENSOR_ROLE_BUFFER) {
      floating_buffers_.push_back({i, floating_values_});
      floating_values_ += tensor.Elements();
    } else {
      parameters_.push_back({i, parameter_values_, layout_.size()});
      parameter_values_ += tensor.Elements();
      const DType wide = tensor.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
      if (wide == DType::kF64 && codec_ == Codec::kNone) sum_type_ = wide;
      for (const std::string& state : states) {
        layout_.push_back(
            {OuterTensorName(state, tensor.name), wide, tensor.shape, v1::TENSOR_ROLE_OUTER_STATE});
      }
    }
  }
  for (size_t i = 0; i < layout_.size(); ++i) {
    const size_t bytes = layout_[i].Bytes();
    values_.push_back(i < model.size() ? HostBytes::Allocate(bytes) : HostBytes::Zeros(bytes));
  }
}

absl::Status OuterSteps::Load(const TensorSource& committed) {
  if (const absl::Status same = CheckSameLayout(layout_, committed.layout); !same.ok())
    return absl::FailedPreconditionError(same.message());
  unsent_ = {};
  for (size_t i = 0; i < layout_.size(); ++i) {
    ASSIGN_OR_RETURN(const HostBytes value, committed.read(i));
    std::ranges::copy(value.bytes, values_[i].bytes.begin());
  }
  return absl::OkStatus();
}

// A site is weighted by its rows, and a share of pooled data by its samples. Either way the ranks'
// weights add up to the round's samples, unless a script gives its samples other weights.
absl::StatusOr<double> OuterSteps::OwnWeight(const Share& share, HostGroup& group) const {
  const auto samples = static_cast<double>(share.samples);
  if (!local_) return samples * share.weight_per_sample;
  const auto rows = static_cast<double>(share.rows);
  const HostBytes sums = HostBytes::Allocate(2 * sizeof(double));
  const std::span<double> all = sums.As<double>();
  all[0] = samples;
  all[1] = rows;
  RETURN_IF_ERROR(group.Sum(sums, DType::kF64));
  return share.rows == 0 ? 0 : rows * all[0] / all[1] * share.weight_per_sample;
}

template <typename Real>
absl::Status OuterSteps::SumChanges(const TensorSource& trained, double weight, HostGroup& group) {
  sum_ = {};
  sum_ = HostBytes::Allocate(parameter_values_ * sizeof(Real));
  const std::span<Real> own = sum_.As<Real>();
  for (const Part& part : parameters_) {
    ASSIGN_OR_RETURN(const HostBytes value, trained.read(part.tensor));
    const TensorInfo& tensor = layout_[part.tensor];
    WeighChange(tensor.dtype, values_[part.tensor], value,
                static_cast<Real>(weight / usual_weight_),
                own.subspan(part.offset, tensor.Elements()));
  }
  if (!unsent_.bytes.empty())
    std::ranges::transform(own, unsent_.As<Real>(), own.begin(), std::plus());
  if (!AllFinite(sum_type_, sum_.view())) return NotFinite(/*own_fault=*/true);
  next_unsent_ = {};
  if (codec_ == Codec::kNone || group.size() == 1) return group.Sum(sum_, sum_type_);
  next_unsent_ = sum_;
  ASSIGN_OR_RETURN(sum_, CompressedSum(codec_, next_unsent_, group));
  return absl::OkStatus();
}

absl::Status OuterSteps::CombineBuffers(const TensorSource& trained, double weight,
                                        HostGroup& group) {
  buffer_sums_ = HostBytes::Allocate(floating_values_ * sizeof(double));
  const std::span<double> sums = buffer_sums_.As<double>();
  for (const Part& part : floating_buffers_) {
    ASSIGN_OR_RETURN(const HostBytes value, trained.read(part.tensor));
    const TensorInfo& tensor = layout_[part.tensor];
    Widen(tensor.dtype, value.view(), sums.subspan(part.offset, tensor.Elements()));
  }
  for (double& sum : sums) sum *= weight;
  if (!sums.empty()) RETURN_IF_ERROR(group.Sum(buffer_sums_, DType::kF64));
  integers_ = HostBytes::Zeros(group.size() * integer_bytes_);
  for (const Part& part : integer_buffers_) {
    ASSIGN_OR_RETURN(const HostBytes value, trained.read(part.tensor));
    std::ranges::copy(value.bytes,
                      integers_.bytes.subspan(group.rank() * integer_bytes_ + part.offset).begin());
  }
  return integer_bytes_ == 0 ? absl::OkStatus() : group.AllGather(integers_);
}

absl::StatusOr<double> OuterSteps::Exchange(const TensorSource& trained, const Share& share,
                                            HostGroup& group) {
  ASSIGN_OR_RETURN(const double weight, OwnWeight(share, group));
  RETURN_IF_ERROR(sum_type_ == DType::kF64 ? SumChanges<double>(trained, weight, group)
                                           : SumChanges<float>(trained, weight, group));
  RETURN_IF_ERROR(CombineBuffers(trained, weight, group));
  if (AllFinite(sum_type_, sum_.view()) && AllFinite(DType::kF64, buffer_sums_.view()))
    return weight;
  return NotFinite(/*own_fault=*/false);
}

void OuterSteps::Step(const Part& part, double to_mean, uint64_t round) const {
  const size_t size = layout_[part.tensor].Elements();
  std::vector<double> room(kBlockValues * (2 + states_per_parameter_));
  std::vector<std::span<double>> states(states_per_parameter_);
  for (size_t begin = 0; begin < size; begin += kBlockValues) {
    const size_t count = std::min(kBlockValues, size - begin);
    const auto block = [&](size_t i) { return std::span(room).subspan(i * kBlockValues, count); };
    const auto load = [&](size_t tensor, std::span<double> into) {
      WidenBlock(values_[tensor], layout_[tensor].dtype, begin, into);
    };
    const auto store = [&](size_t tensor, std::span<const double> from) {
      const DType type = layout_[tensor].dtype;
      Narrow(type, from, BlockOf(values_[tensor], type, begin, count));
    };
    const std::span<double> global = block(0);
    const std::span<double> weights = block(1);
    load(part.tensor, global);
    WidenBlock(sum_, sum_type_, part.offset + begin, weights);
    for (size_t i = 0; i < states.size(); ++i) load(part.state + i, states[i] = block(2 + i));
    for (size_t i = 0; i < count; ++i) weights[i] = global[i] - to_mean * weights[i];
    if (outer_) OuterStep(*outer_, round, global, weights, states);
    store(part.tensor, weights);
    for (size_t i = 0; i < states.size(); ++i) store(part.state + i, states[i]);
  }
}

absl::Status OuterSteps::Apply(double all_weight, uint64_t round) {
  const auto finite = [&](size_t i) { return AllFinite(layout_[i].dtype, values_[i].view()); };
  for (const Part& part : parameters_) {
    Step(part, usual_weight_ / all_weight, round);
    bool sound = finite(part.tensor);
    for (size_t i = 0; i < states_per_parameter_; ++i) sound &= finite(part.state + i);
    if (!sound) {
      return absl::InvalidArgumentError(
          "tensor " + Quoted(layout_[part.tensor].name) +
          " overflowed in the outer step. Lower the outer optimizer's lr.");
    }
  }
  const std::span<double> means = buffer_sums_.As<double>();
  for (double& mean : means) mean /= all_weight;
  for (const Part& part : floating_buffers_) {
    const TensorInfo& tensor = layout_[part.tensor];
    Narrow(tensor.dtype, means.subspan(part.offset, tensor.Elements()), values_[part.tensor].bytes);
  }
  for (const Part& part : integer_buffers_) {
    const std::span<char> largest = values_[part.tensor].bytes;
    integers_.view().copy(largest.data(), largest.size(), part.offset);
    for (size_t at = part.offset; at < integers_.bytes.size(); at += integer_bytes_)
      KeepLarger(layout_[part.tensor].dtype, integers_.view().substr(at, largest.size()), largest);
  }
  unsent_ = next_unsent_;
  return absl::OkStatus();
}

TensorSource FirstOuterState(const Plan& plan, const Layout& model) {
  if (!plan.mesh || plan.exchange != Exchange::kChanges) return {};
  const OuterSteps fresh(plan, model);
  return WithRoles(InMemory(fresh.layout(), fresh.values()), {v1::TENSOR_ROLE_OUTER_STATE});
}

}  // namespace regatta
