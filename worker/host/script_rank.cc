#include "worker/host/script_rank.h"

#include <cmath>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "common/base/command_line.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "common/job/description.h"
#include "worker/daemon/caller.h"
#include "worker/daemon/device.h"
#include "worker/host/script_process.h"
#include "worker/host/script_replica.h"
#include "worker/host/welcome.h"
#include "worker/launch/launch_results.h"
#include "worker/launch/launched_rank.h"

namespace regatta {
namespace {

absl::Status ScriptEnded() { return absl::AbortedError("the script has ended before its job."); }

// A script, as the trainer of a launch's rank.
class ScriptRank final : public RankTrainer {
 public:
  ScriptRank(const internal::LaunchOrder& order, const Caller& caller)
      : order_(order), caller_(caller), plan_(order.job()) {}

  absl::Status Guarded(const std::function<absl::Status()>& life) override {
    absl::Status status = life();
    const bool left = link_ != nullptr && !link_->Break(absl::OkStatus()).ok();
    return left && !status.ok() && !absl::IsCancelled(status) ? ScriptEnded() : status;
  }

  absl::StatusOr<std::unique_ptr<LaunchStore>> OpenStore(const Meeting& meeting) override {
    RETURN_IF_ERROR(Greet(meeting.listener.get()));
    return BorrowStore(*link_, meeting.master.host, meeting.master.port);
  }

  absl::StatusOr<HostGroup*> Connect(const Seat& seat) override {
    if (link_ == nullptr) RETURN_IF_ERROR(Greet(/*listener=*/-1));
    group_ = std::make_unique<ScriptGroup>(*link_);
    RETURN_IF_ERROR(group_->Join(seat, order_.collectives(), nullptr));
    return group_.get();
  }

  // Serves the script from the end of `regatta.init` to the start of its loop.
  absl::StatusOr<v1::DataSummary> LoadData(const internal::LaunchRecord* stored) override {
    for (internal::Answer answer;;) {
      ASSIGN_OR_RETURN(internal::Call call, Exchange(std::exchange(answer, {})));
      if (call.has_next() && data_ != nullptr) {
        data_->SetDigest(call.next(), "launch");
        return data_->summary();
      }
      if (call.has_count_steps()) {
        ASSIGN_OR_RETURN(const uint64_t steps, TotalSteps(call.count_steps(), stored));
        answer.set_steps(steps);
      } else if (call.has_declare()) {
        answer = Declare(std::move(*call.mutable_declare()));
      }
    }
  }

  const v1::JobSpec& job() const override { return order_.job(); }
  bool schedule_has_end() const override {
    return counted_ || job().optimizer().schedule().has_cosine();
  }
  absl::Status Adopt(const v1::DataSummary& /*agreed*/) override { return absl::OkStatus(); }

  absl::StatusOr<Replicable*> Build(const Plan& plan, const v1::DataSummary& agreed) override {
    all_samples_ = agreed.train_samples();
    link_->OnCountSteps(std::bind_front(&ScriptRank::StepsOfThisJob, this));
    replica_ = std::make_unique<ScriptReplica>(
        plan, *link_, *group_,
        ScriptReplica::Hooks{.main = [this] { return first(); }, .tick = [](double) {}});
    replica_->Prepare(*data_, order_.place().rank(), counted_);
    return replica_.get();
  }

  absl::StatusOr<TensorSource> Beginning(std::optional<TensorReader> given,
                                         const Path& scratch) override {
    if (job().model().has_init_from()) {
      ASSIGN_OR_RETURN(
          const TensorSource weights,
          TensorsOfFirstRank(given ? FromFile(*std::move(given)) : TensorSource(), *group_));
      internal::Load how;
      how.set_given(true);
      RETURN_IF_ERROR(LoadState(*link_, weights, how));
    }
    RETURN_IF_ERROR(replica_->SaveBeginning(scratch));
    return first() ? FromSpool(scratch) : TensorSource();
  }

  absl::Duration Waited() override { return group_->waited(); }

  uint64_t PeakMemory() const override {
    std::ifstream status(absl::StrCat("/proc/", script_->pid(), "/status"));
    uint64_t kibibytes = 0;
    for (std::string word; status >> word;) {
      if (word == "VmHWM:") status >> kibibytes;
    }
    return kibibytes << 10;
  }

  // Lets the script run to its end. The results are written even if it fails there.
  absl::StatusOr<Attachments> Finish(const CheckpointFolder* folder,
                                     const v1::MeshProgress& last) override {
    internal::Answer answer;
    internal::Duty& duty = *answer.mutable_duty();
    duty.set_main(first());
    duty.set_step(last.round() * plan_.work.steps);
    duty.mutable_task()->mutable_finish()->set_main(first());
    *duty.mutable_task()->mutable_eval_metrics() = last.eval().metrics();
    while (true) {
      const absl::StatusOr<internal::Call> call = Exchange(std::exchange(answer, {}));
      if (!call.ok() || call->has_commit()) return data_->attachments();
      if (call->has_count_steps()) answer.set_steps(StepsOfThisJob(call->count_steps()));
      if (!call->has_final_weights() || folder == nullptr) continue;
      ASSIGN_OR_RETURN(TensorReader file, folder->OpenTensors(folder->latest()));
      RETURN_IF_ERROR(replica_->Give(FromFile(std::move(file)), /*whole=*/true));
    }
  }

 private:
  bool first() const { return order_.place().rank() == 0; }

  // Answers the script's last call, and returns its next call.
  absl::StatusOr<internal::Call> Exchange(internal::Answer answer) {
    RETURN_IF_ERROR(link_->Break(link_->Send(std::move(answer))));
    absl::StatusOr<internal::Call> call = link_->Receive();
    RETURN_IF_ERROR(link_->Break(call.status()));
    return call;
  }

  // Serves the script's hello. Its next call is `connect`, which LoadData answers.
  absl::Status Greet(int listener) {
    ASSIGN_OR_RETURN(script_, ScriptProcess::Lend(caller_.descriptor(), listener));
    link_ = std::make_unique<ScriptLink>(script_->socket(), [this](bool /*moved*/) {
      return caller_.Gone() ? ScriptEnded() : absl::OkStatus();
    });
    ASSIGN_OR_RETURN(const internal::Call hello, link_->Receive());
    internal::Answer answer;
    internal::Welcome& welcome = *answer.mutable_welcome();
    ASSIGN_OR_RETURN(welcome, WelcomeFor(hello.hello(), plan_, order_.config()));
    welcome.set_slot(order_.place().rank());
    welcome.set_local_rank(order_.place().local_rank());
    welcome.set_threads(order_.config().threads());
    welcome.set_main(first());
    welcome.set_out_dir(ScriptFolderOf(order_));
    return Exchange(std::move(answer)).status();
  }

  // A launch that resumes from `stored` keeps the schedule that it began with.
  absl::StatusOr<uint64_t> TotalSteps(const internal::Declaration& declared,
                                      const internal::LaunchRecord* stored) {
    counted_ = true;
    if (stored != nullptr) {
      const double total = stored->tracker().schedule().total();
      if (total > 0) return std::llround(total);
      return CountSteps(Plan(stored->job()), declared, stored->data().train_samples());
    }
    uint64_t all_samples = 0;
    if (IsLocal(job()) && plan_.epochs > 0) {
      ASSIGN_OR_RETURN(const auto sites, MessagesOfAllRanks(declared, *group_));
      for (const internal::Declaration& site : sites) all_samples += UsedSamples(plan_, site);
    }
    return CountSteps(plan_, declared, all_samples);
  }

  // The job's steps, for use once the loop has begun and the ranks have agreed on their data.
  uint64_t StepsOfThisJob(const internal::Declaration& declared) const {
    return CountSteps(plan_, declared, all_samples_);
  }

  internal::Answer Declare(internal::Declaration declared) {
    absl::StatusOr<ScriptData> data =
        ScriptData::Accept(plan_, kDataFormat, std::move(declared), /*min_rows=*/0);
    internal::Answer answer;
    if (data.ok()) {
      data_ = std::make_unique<ScriptData>(*std::move(data));
      *answer.mutable_selection() = data_->Selection();
    } else {
      answer.set_refusal(data.status().message());
    }
    return answer;
  }

  const internal::LaunchOrder& order_;
  const Caller& caller_;
  Plan plan_;
  std::unique_ptr<ScriptProcess> script_;
  std::unique_ptr<ScriptLink> link_;
  std::unique_ptr<ScriptGroup> group_;
  std::unique_ptr<ScriptData> data_;
  std::unique_ptr<ScriptReplica> replica_;
  uint64_t all_samples_ = 0;
  // Whether the script has asked for the job's number of steps before its loop.
  bool counted_ = false;
};

}  // namespace

void HostLaunchedScript(const internal::LaunchOrder& order, int socket) {
  const absl::StatusOr<Caller> caller = Caller::Meet(socket);
  if (!caller.ok()) FlushAndExit(ExitCode(caller.status()));
  internal::LaunchOrder own = order;
  const v1::Device& device = caller->introduction().device();
  *own.mutable_config()->mutable_device() = device.kind() == "cuda" ? device : ProbeCpu();
  ScriptRank trainer(own, *caller);
  RunRank(own, trainer);
}

}  // namespace regatta
