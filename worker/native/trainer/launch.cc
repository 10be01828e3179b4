#include "worker/native/trainer/launch.h"

#include <unistd.h>

#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "common/base/command_line.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "common/results/given_adapter.h"
#include "common/results/module_file.h"
#include "worker/launch/launched_rank.h"
#include "worker/native/collectives/lent_group.h"
#include "worker/native/collectives/tcp_store.h"
#include "worker/native/strategies/native_replica.h"
#include "worker/native/training/attach.h"
#include "worker/native/training/runtime.h"
#include "worker/native/training/start.h"

namespace regatta {
namespace {

// A built-in model, as the trainer of a launch's rank.
class NativeRank final : public RankTrainer {
 public:
  explicit NativeRank(const internal::LaunchOrder& order) : order_(order) {}

  absl::Status Guarded(const std::function<absl::Status()>& life) override {
    return Catching(life);
  }

  absl::StatusOr<std::unique_ptr<LaunchStore>> OpenStore(const Meeting& meeting) override {
    return OpenTcpStore(meeting.master, meeting.listener, timeout());
  }

  absl::StatusOr<HostGroup*> Connect(const Seat& seat) override {
    group_ = std::make_shared<Group>(
        GroupOptions{.rank = seat.rank,
                     .size = seat.size,
                     .host = seat.host,
                     .timeout = timeout(),
                     .rendezvous = seat.rendezvous,
                     .gpu = order_.collectives() == "gloo" ? "" : device().uuid(),
                     .needs_nccl = order_.collectives() == "nccl"},
        absl::OkStatus);
    lent_ = std::make_unique<LentGroup>(*group_);
    return lent_.get();
  }

  absl::StatusOr<v1::DataSummary> LoadData(const internal::LaunchRecord* stored) override {
    internal::TrainerConfig config = order_.config();
    config.set_allow_any_path(true);
    ASSIGN_OR_RETURN(workload_, LoadWorkload(
                                    order_.job(), config, order_.place().rank(), [] {},
                                    stored == nullptr ? nullptr : &stored->data()));
    if (order_.job().model().has_torchscript()) {
      ASSIGN_OR_RETURN(workload_.module, ReadModule(order_.init_from()));
      workload_.summary.set_weights_digest(Crc32(workload_.module));
    }
    return workload_.PublicSummary();
  }

  const v1::JobSpec& job() const override { return workload_.spec; }
  absl::Status Adopt(const v1::DataSummary& agreed) override { return workload_.Adopt(agreed); }

  absl::StatusOr<Replicable*> Build(const Plan& plan, const v1::DataSummary& agreed) override {
    ASSIGN_OR_RETURN(learner_, Learner::Create(plan.job(), agreed, device(), workload_.files()));
    replica_ = std::make_unique<NativeReplica>(plan, *learner_, workload_.data);
    replica_->Prepare(order_.place().rank(),
                      {order_.config().duty_cycle(), [](double /*progress*/, absl::Duration rest) {
                         absl::SleepFor(rest);
                         return absl::OkStatus();
                       }});
    replica_->UseGroup(group_);
    return replica_.get();
  }

  absl::StatusOr<TensorSource> Beginning(std::optional<TensorReader> given,
                                         const Path& /*scratch*/) override {
    if (order_.place().rank() > 0) return TensorSource();
    std::optional<Bundle> weights;
    if (given) {
      RETURN_IF_ERROR(CheckGivenAdapter(job(), *given));
      weights = NamedForModel(BundleOf(*std::move(given)), learner_->model_state());
    }
    ASSIGN_OR_RETURN(Bundle beginning, replica_->Beginning(weights));
    return TensorsOf(std::move(beginning));
  }

  bool schedule_has_end() const override { return job().optimizer().schedule().has_cosine(); }
  absl::Status Settle(ProgressTracker& tracker) override {
    return replica_->strategy().Settle(tracker);
  }
  absl::Duration Waited() override { return group_->Waited(); }
  uint64_t PeakMemory() const override { return regatta::PeakMemory(device()); }

  absl::StatusOr<Attachments> Finish(const CheckpointFolder* folder,
                                     const v1::MeshProgress& /*last*/) override {
    if (folder == nullptr) return Attachments();
    ASSIGN_OR_RETURN(Attachments attachments, AttachmentsOf(workload_));
    if (!workload_.module.empty()) attachments[std::string(kModuleTensor)] = workload_.module;
    return attachments;
  }

 private:
  const v1::Device& device() const { return order_.config().device(); }
  absl::Duration timeout() const { return FromProto(order_.job().timeouts().stall()); }

  const internal::LaunchOrder& order_;
  std::shared_ptr<Group> group_;
  std::unique_ptr<LentGroup> lent_;
  Workload workload_;
  std::unique_ptr<Learner> learner_;
  std::unique_ptr<NativeReplica> replica_;
};

}  // namespace

void RunNativeRank(const char* descriptor) {
  internal::LaunchOrder order;
  if (int fd = -1; !absl::SimpleAtoi(descriptor, &fd) || !order.ParseFromFileDescriptor(fd)) {
    _exit(ExitCode(absl::InvalidArgumentError("only `worker launch` starts this program so.")));
  }
  // Gloo announces its group on std::cout, so that stream is silenced.
  std::cout.setstate(std::ios::failbit);
  PrepareRuntime(static_cast<int>(order.config().threads()));
  NativeRank trainer(order);
  RunRank(order, trainer);
}

}  // namespace regatta
