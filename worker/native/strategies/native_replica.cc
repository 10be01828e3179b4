#include "worker/native/strategies/native_replica.h"

#include <algorithm>
#include <map>

#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "worker/native/collectives/lent_group.h"

namespace regatta {
namespace {

// A limit on process groups that are still running. A group that is abandoned while it connects
// holds threads and sockets until its peer wakes or it times out. The surviving replicas collect
// such groups at the same rate, so the limit differs by slot, and they do not all give up at once.
constexpr uint32_t kMaxGroups = 32;

uint32_t CrcOf(const State& state) {
  uint32_t crc = 0;
  for (const NamedTensor& tensor : state) {
    const State host = OnHost({tensor});
    crc = Crc32({BytesOf(host[0]).data(), BytesOf(host[0]).size()}, crc);
  }
  return crc;
}

}  // namespace

NativeReplica::NativeReplica(Plan plan, Learner& learner, const Dataset& data, std::string gpu)
    : plan_(std::move(plan)),
      learner_(learner),
      data_(data),
      gpu_(std::move(gpu)),
      strategy_(MakeMeshStrategy(plan_, learner)) {}

void NativeReplica::Prepare(uint32_t shard, LoopControl control) {
  slot_ = shard;
  source_ = std::make_unique<SampleSource>(plan_, data_.train, IsLocal(plan_.job()) ? shard : 0);
  control_ = std::move(control);
}

uint32_t NativeReplica::Digest() const {
  State shared = strategy_->Committed();
  std::erase_if(shared, [](const NamedTensor& t) { return t.role == v1::TENSOR_ROLE_INNER_STATE; });
  return CrcOf(shared);
}

absl::StatusOr<Bundle> NativeReplica::Beginning(const std::optional<Bundle>& weights) {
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

absl::Status NativeReplica::Step(MeshSession& session) {
  if (session.tracker().evaluating()) return Evaluate(session);
  return strategy_->Step({session, *group_, *source_, control_});
}

absl::Status NativeReplica::Evaluate(MeshSession& session) {
  v1::Contribution part;
  LoopControl while_open = control_;
  while_open.on_batch = [&](double progress, absl::Duration rest) {
    RETURN_IF_ERROR(control_.on_batch(progress, rest));
    return session.CheckOpen();
  };
  while_open.cut_short = [&] {
    part.set_pausing(session.CutsShort());
    return part.pausing();
  };
  const v1::SampleRange share = session.tracker().TestShareOf(session.attempt(), session.rank());
  ASSIGN_OR_RETURN(const v1::TaskResult score,
                   strategy_->Evaluate(learner_, {data_.test, share}, while_open, *group_));
  part.set_samples(score.samples());
  part.set_loss_sum(score.loss_sum());
  if (score.has_correct()) part.set_correct(score.correct());
  part.set_digest(Digest());
  RETURN_IF_ERROR(session.BeginSync());
  RETURN_IF_ERROR(group_->Await());
  const v1::JobSpec& job = plan_.job();
  if (!session.tracker().state().evaluation_due() ||
      (job.evaluation().metrics().empty() && !job.model().has_lora()))
    return session.Commit(std::move(part)).status();
  // The further metrics may be too large for a vote, so the ranks pool them among themselves.
  LentGroup group(*group_);
  ASSIGN_OR_RETURN(const std::vector<v1::TaskResult> scores, MessagesOfAllRanks(score, group));
  EvaluationSums sums;
  for (int rank = 0; rank < group.size(); ++rank) {
    const v1::Replica& replica = session.attempt().participants(rank).replica();
    sums.Add(plan_, replica.slot(), replica.worker(), scores[rank]);
  }
  RETURN_IF_ERROR(sums.fit);
  return session.Commit(std::move(part), std::move(sums)).status();
}

absl::Status NativeReplica::JoinGroup(const Seat& seat, MeshSession& session) {
  if (std::cmp_greater(Group::Running(), kMaxGroups + slot_ % kMaxGroups))
    return absl::InternalError("too many abandoned process groups still wait for their peers");
  group_ =
      std::make_shared<Group>(GroupOptions{.rank = seat.rank,
                                           .size = seat.size,
                                           .host = seat.host,
                                           .timeout = FromProto(plan_.job().timeouts().stall()),
                                           .rendezvous = seat.rendezvous,
                                           .gpu = gpu_},
                              [&session] { return session.KeepWaiting(); });
  return absl::OkStatus();
}

absl::Status NativeReplica::Load(const TensorSource& tensors) {
  strategy_.reset();
  strategy_ = MakeMeshStrategy(plan_, learner_);
  return strategy_->Load(BundleOf(tensors), *group_);
}

absl::Status NativeReplica::Rewind() {
  strategy_->Rewind();
  return absl::OkStatus();
}

absl::StatusOr<TensorSource> NativeReplica::Committed(Purpose purpose) {
  const State committed = strategy_->Committed();
  return ReadAll(
      TensorsOf(BundleOf(purpose == Purpose::kHealing ? committed : CopyToHost(committed))));
}

absl::Status NativeReplica::Save(const Path& path) {
  if (path.empty()) return strategy_->Save(nullptr, *group_);
  ASSIGN_OR_RETURN(TensorWriter writer, TensorWriter::Create(path, strategy_->CheckpointLayout()));
  const auto write = [&](size_t tensor, const at::Tensor& value) {
    const State host = OnHost({{"", value}});
    return writer.Append(tensor, {BytesOf(host[0]).data(), BytesOf(host[0]).size()});
  };
  RETURN_IF_ERROR(strategy_->Save(write, *group_));
  return writer.Finish().status();
}

}  // namespace regatta
