#include "worker/native/trainer/check.h"

#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <poll.h>
#include <unistd.h>

#include <map>

#include "common/base/command_line.h"
#include "common/base/status_macros.h"
#include "engine/agent/message_socket.h"
#include "worker/daemon/precision.h"
#include "worker/native/collectives/transport.h"
#include "worker/native/training/runtime.h"
#include "worker/native/training/trial.h"

namespace regatta {
namespace {

// Every plain trial comes before any tuned one, so that a crash of the tuned path cannot hide
// whether the device trains at all.
class Trials {
 public:
  Trials(const internal::TrainerConfig& config, MessageSocket& parent)
      : config_(config), parent_(parent) {}

  absl::Status Run() {
    ASSIGN_OR_RETURN(const std::string usual, ChoosePrecision("auto", config_.device()));
    for (const bool tuned : {false, true}) {
      for (const TrialModel& model : TrialModels()) {
        RETURN_IF_ERROR(Try(model, "fp32", tuned, usual == "fp32"));
        if (usual != "fp32") RETURN_IF_ERROR(Try(model, usual, tuned, /*usual=*/true));
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Execution> ExecutionOf(const TrialModel& model, const std::string& precision,
                                        bool tuned) const {
    v1::Device device = config_.device();
    if (device.kind() != "cuda" && !tuned) return Execution();
    device.clear_tuned_models();
    if (tuned) device.add_tuned_models(model.kind);
    ASSIGN_OR_RETURN(v1::JobSpec job, ComparedJob(model));
    job.set_precision(precision);
    return ChooseExecution(job, device);
  }

  absl::Status Try(const TrialModel& model, const std::string& precision, bool tuned, bool usual) {
    internal::CheckNews news;
    internal::Trial trial;
    trial.set_model(model.kind);
    trial.set_dropout(model.dropout);
    trial.set_precision(precision);
    trial.set_tuned(tuned);
    *news.mutable_begun() = trial;
    parent_.Send(news);

    const bool gpu = config_.device().kind() == "cuda";
    // Some of our CPU kernels serve only a single thread.
    if (!gpu) at::set_num_threads(1);
    ASSIGN_OR_RETURN(const Execution execution, ExecutionOf(model, precision, tuned));
    ASSIGN_OR_RETURN(TrialOutcome outcome, TakeTrialSteps(model, execution));
    if (gpu && !model.dropout) {
      if (!references_.contains(&model)) {
        ASSIGN_OR_RETURN(references_[&model], TakeTrialSteps(model, Execution()));
      }
      *trial.mutable_from_reference() = DifferenceOf(outcome, references_[&model]);
    }
    if (tuned) {
      *trial.mutable_from_plain() = DifferenceOf(outcome, plain_.at({&model, precision}));
    } else {
      plain_[{&model, precision}] = std::move(outcome);
    }
    at::set_num_threads(static_cast<int>(config_.threads()));
    if (usual && !model.dropout) RETURN_IF_ERROR(TimeTrial(model, execution, trial));
    *news.mutable_done() = trial;
    parent_.Send(news);
    return absl::OkStatus();
  }

  const internal::TrainerConfig& config_;
  MessageSocket& parent_;
  std::map<const TrialModel*, TrialOutcome> references_;
  std::map<std::pair<const TrialModel*, std::string>, TrialOutcome> plain_;
};

// A rendezvous in memory, for a group of one rank.
class OwnRendezvous final : public Rendezvous {
 public:
  absl::Status Set(const std::string& key, const std::string& value) override {
    values_[key] = value;
    return absl::OkStatus();
  }
  absl::StatusOr<std::string> Get(const std::string& key) override { return values_.at(key); }
  void Cancel() override {}

 private:
  std::map<std::string, std::string> values_;
};

// Uses and aborts an NCCL group, and then a second one, as happens when a mesh's quorum changes.
absl::Status TryNccl(const v1::Device& device) {
  constexpr int64_t kValues = 1 << 20;
  const at::Device place = BuildsGpu().Open(device.index());
  for (int group = 0; group < 2; ++group) {
    const std::unique_ptr<GpuTransport> nccl =
        ConnectWithNccl({.host = "127.0.0.1",
                         .timeout = absl::Minutes(1),
                         .rendezvous = std::make_shared<OwnRendezvous>()});
    const at::Tensor values = at::ones({kValues}, place);
    nccl->AllReduce(values, Reduction::kSum);
    const auto total = values.sum().item<int64_t>();
    nccl->Check();
    if (total != kValues) return absl::InternalError("a sum came out wrong");
    nccl->Abort();
  }
  return absl::OkStatus();
}

}  // namespace

void RunCheck() {
  MessageSocket parent{Descriptor(kTrainerSocket)};
  internal::CheckOrder order;
  while (!parent.Receive(order)) {
    pollfd wanted{.fd = kTrainerSocket, .events = POLLIN, .revents = 0};
    poll(&wanted, 1, -1);
    if (!parent.Pump())
      _exit(ExitCode(absl::InvalidArgumentError("only `worker` starts this program.")));
  }
  PrepareRuntime(static_cast<int>(order.config().threads()));
  const absl::Status status = Catching([&] {
    return order.nccl() ? TryNccl(order.config().device()) : Trials(order.config(), parent).Run();
  });
  internal::CheckNews news;
  if (status.ok()) {
    news.set_finished(true);
  } else {
    news.set_passing(IsOutOfMemory(status));
    news.set_error(news.passing() ? "the device had too little free memory" : status.message());
  }
  parent.Send(news);
  _exit(kExitDone);
}

}  // namespace regatta
