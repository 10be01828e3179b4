#include "worker/native/trainer/launched_rank.h"

#include <iostream>
#include <limits>

#include "absl/strings/str_format.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/agreement.h"
#include "common/job/evaluation.h"
#include "common/json/print_message.h"
#include "common/results/given_adapter.h"
#include "common/results/module_file.h"
#include "common/results/preprocess_file.h"
#include "common/results/results.h"
#include "worker/launch/meeting.h"
#include "worker/launch/secret.h"
#include "worker/native/collectives/messages.h"
#include "worker/native/collectives/tcp_rendezvous.h"
#include "worker/native/strategies/fixed_mesh.h"
#include "worker/native/training/attach.h"
#include "worker/native/training/runtime.h"
#include "worker/native/training/start.h"

namespace regatta {
namespace {

constexpr absl::Duration kProgressPeriod = absl::Seconds(2);

v1::JobSpec AsMeshJob(v1::JobSpec job, uint64_t epoch_size) {
  if (!job.strategy().has_single()) return job;
  const v1::Strategy::Single single = job.strategy().single();
  v1::Strategy::Ddp& ddp = *job.mutable_strategy()->mutable_ddp();
  if (single.has_steps()) ddp.set_steps(single.steps());
  if (single.has_epochs()) ddp.set_epochs(single.epochs());
  // `single` counts these in its own unit, and takes 1 for each epoch. `ddp` counts steps.
  const auto in_steps = [&](uint64_t every) {
    const uint64_t unit =
        single.has_epochs() || every == 1 ? DivideRoundingUp(epoch_size, job.batch_size()) : 1;
    return std::min<uint64_t>(every * unit, std::numeric_limits<uint32_t>::max());
  };
  job.mutable_evaluation()->set_every_rounds(in_steps(job.evaluation().every_rounds()));
  if (job.checkpoint().has_every_rounds()) {
    job.mutable_checkpoint()->set_every_rounds(in_steps(job.checkpoint().every_rounds()));
  }
  return job;
}

// Rank 0 reads each tensor of `source`, and sends it to the rest. All must read in the same order.
Bundle Broadcasting(const Layout& layout, const Bundle& source, Group& group) {
  return {layout, [layout, source, &group](size_t i) -> absl::StatusOr<at::Tensor> {
            ASSIGN_OR_RETURN(at::Tensor value, group.rank() == 0
                                                   ? source.read(i)
                                                   : AllocateOnHost({layout[i]})[0].value);
            group.Broadcast(value);
            RETURN_IF_ERROR(group.Await());
            return value;
          }};
}

// Only a mistake in what the user typed is bad usage.
absl::Status AsFailure(const absl::Status& status) {
  return absl::IsInvalidArgument(status) ? absl::FailedPreconditionError(status.message()) : status;
}

}  // namespace

LaunchedRank::LaunchedRank(const internal::LaunchOrder& order) : order_(order), spec_(order.job()) {
  if (order.has_max_time()) deadline_ = MonotonicNow() + FromProto(order.max_time());
}

bool LaunchedRank::Stop() {
  stopping_ = true;
  return training_;
}

absl::Status LaunchedRank::Run() {
  if (first()) {
    ASSIGN_OR_RETURN(results_, ResultsFolder::Open(order_.out(), ClaimantOf(order_)));
    ASSIGN_OR_RETURN(CheckpointFolder folder, CheckpointFolder::Open(order_.out()));
    folder_ = std::make_unique<CheckpointFolder>(std::move(folder));
    // Checkpoints without a claim are of format 1, and may turn out to be another job's.
    if (folder_->empty()) RETURN_IF_ERROR(results_->Claim());
  }
  RETURN_IF_ERROR(Connect());
  RETURN_IF_ERROR(AsFailure(LoadData()));
  spec_ = AsMeshJob(spec_, record_.data().train_samples());
  profile_.idle_bytes = PeakMemory(order_.config().device());
  ASSIGN_OR_RETURN(learner_, Learner::Create(spec_, record_.data(), order_.config().device(),
                                             workload_.files()));
  state_ = std::make_unique<ReplicaState>(spec_, record_.data(), *learner_,
                                          /*lone=*/order_.job().strategy().has_single());
  RETURN_IF_ERROR(LoadState());
  training_ = true;
  RETURN_IF_ERROR(AsFailure(Train()));
  const bool done = course().finished() && !course().state().evaluation_due();
  const absl::Status concluded = first() ? Conclude(done) : absl::OkStatus();
  if (!order_.profile().empty())
    RETURN_IF_ERROR(profile_.Write(order_, PeakMemory(order_.config().device())));
  // A launcher ends all the ranks once one exits with 75, so none may before the files are written.
  RETURN_IF_ERROR(
      FromFirstRank(concluded.ok() ? absl::StatusOr<std::string>("") : concluded, *group_)
          .status());
  Largest(0, *group_).IgnoreError();
  return done ? absl::OkStatus() : absl::CancelledError();
}

void LaunchedRank::LetGoOfResults() {
  if (results_ != nullptr && folder_ != nullptr && folder_->empty()) results_->Abandon();
  results_.reset();
}

absl::Status LaunchedRank::Connect() {
  const internal::LaunchPlace& place = order_.place();
  GroupOptions options{.rank = static_cast<int>(place.rank()),
                       .size = static_cast<int>(place.size()),
                       .host = "",
                       .timeout = FromProto(spec_.timeouts().stall()),
                       .rendezvous = nullptr,
                       .gpu = order_.collectives() == "gloo" ? "" : order_.config().device().uuid(),
                       .needs_nccl = order_.collectives() == "nccl"};
  Meeting meeting;
  if (place.size() > 1) {
    ASSIGN_OR_RETURN(meeting, Meet(order_));
    ASSIGN_OR_RETURN(const std::string secret, ObtainLaunchSecret(order_));
    options.host = meeting.host;
    ASSIGN_OR_RETURN(options.rendezvous,
                     OpenTcpRendezvous(meeting.master, meeting.listener, options, secret));
  }
  group_ = std::make_unique<Group>(options, absl::OkStatus);
  ASSIGN_OR_RETURN(devices_, FromAllRanks(order_.config().device().name().substr(0, 200), *group_));
  if (first()) {
    std::cerr << absl::StrCat(Counted(place.size(), "rank"),
                              place.launcher() == "none" ? "" : " under " + place.launcher(),
                              ", on ", devices_[0], "\n");
  }
  return absl::OkStatus();
}

absl::Status LaunchedRank::LoadData() {
  internal::TrainerConfig config = order_.config();
  config.set_allow_any_path(true);
  ASSIGN_OR_RETURN(
      const std::string bytes,
      FromFirstRank(first() ? folder_->DataOf(order_.job()).SerializeAsString() : "", *group_));
  v1::DataSummary stored;
  const bool goes_on = !bytes.empty() && stored.ParseFromString(bytes);
  ASSIGN_OR_RETURN(
      workload_,
      LoadWorkload(spec_, config, order_.place().rank(), [] {}, goes_on ? &stored : nullptr));
  spec_ = workload_.spec;
  if (spec_.model().has_torchscript()) {
    ASSIGN_OR_RETURN(workload_.module, ReadModule(order_.init_from()));
    workload_.summary.set_weights_digest(Crc32(workload_.module));
  }
  const std::string own = workload_.PublicSummary().SerializeAsString();
  ASSIGN_OR_RETURN(const int64_t longest, Largest(std::ssize(own), *group_));
  ASSIGN_OR_RETURN(const std::vector<std::string> all, FromAllRanks(own, *group_, longest));
  Sites ranks(all.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    ranks[rank].first = absl::StrCat("rank-", rank);
    if (!ranks[rank].second.ParseFromString(all[rank]))
      return absl::DataLossError("a rank's figures arrived damaged");
  }
  *record_.mutable_job() = order_.job();
  // Only rank 0 need have the starting weights.
  ASSIGN_OR_RETURN(
      const std::string earlier,
      FromFirstRank(
          first() && spec_.model().has_init_from() ? PreprocessBeside(order_.init_from()) : "",
          *group_));
  ASSIGN_OR_RETURN(*record_.mutable_data(), CombineData(spec_, ranks, earlier));
  for (const std::string& note : record_.data().notes()) {
    if (first()) std::cerr << "data: " + Printable(note) + "\n";
  }
  for (const auto& [name, summary] : ranks) {
    const uint32_t so_far = record_.data().fingerprint();
    if (IsLocal(spec_))
      record_.mutable_data()->set_fingerprint(Crc32(absl::StrCat(summary.fingerprint()), so_far) |
                                              1);
  }
  return workload_.Adopt(record_.data());
}

absl::StatusOr<Bundle> LaunchedRank::FindStart() {
  const std::string source = "model.init_from " + Quoted(spec_.model().init_from());
  std::optional<Bundle> given;
  if (spec_.model().has_init_from()) {
    absl::StatusOr<TensorReader> reader = TensorReader::OpenGiven(order_.init_from());
    RETURN_IF_ERROR(Prefixed(source, reader.status()));
    RETURN_IF_ERROR(Prefixed(source, CheckGivenAdapter(spec_, *reader)));
    ASSIGN_OR_RETURN(const uint32_t crc, reader->Verify());
    record_.set_init_crc(crc);
    given = NamedForModel(BundleOf(*std::move(reader)), learner_->model_state());
  }
  ASSIGN_OR_RETURN(std::optional<CheckpointFolder::Checkpoint> stored,
                   folder_->Resume(record_, order_.overwrite()));
  RETURN_IF_ERROR(results_->CheckData(DataDigest()));
  RETURN_IF_ERROR(results_->Claim());
  if (stored) {
    *record_.mutable_tracker() = stored->record.tracker();
    std::cerr << "Going on from round " << record_.tracker().progress().round() << ".\n";
    return BundleOf(std::move(stored->tensors));
  }
  absl::StatusOr<Bundle> beginning = state_->Beginning(given);
  if (!beginning.ok()) return Prefixed(source, beginning.status());
  return beginning;
}

absl::Status LaunchedRank::LoadState() {
  const absl::StatusOr<Bundle> start = first() ? FindStart() : Bundle();
  ASSIGN_OR_RETURN(
      const std::string bytes,
      FromFirstRank(
          start.ok() ? absl::StatusOr<std::string>(record_.SerializeAsString()) : start.status(),
          *group_));
  internal::LaunchRecord theirs;
  const Layout layout = state_->strategy().CheckpointLayout();
  if (!theirs.ParseFromString(bytes) || PrintMessage(theirs.job(), JsonStyle::kSettings) !=
                                            PrintMessage(order_.job(), JsonStyle::kSettings)) {
    return absl::InvalidArgumentError(
        "its job differs from rank 0's. Give every rank the same file and --set.");
  }
  if (first())
    RETURN_IF_ERROR(
        Prefixed("the checkpoint does not fit the job", CheckSameLayout(layout, start->layout)));
  record_ = std::move(theirs);
  return state_->Load(Broadcasting(layout, *start, *group_), record_.tracker(), *group_);
}

absl::Status LaunchedRank::Train() {
  FixedMesh mesh(spec_, workload_.data, *state_, *group_, order_.config().duty_cycle());
  const uint64_t first_round = course().progress().round();
  // However short its --max-time, a launch trains a round. It would otherwise be requeued for ever.
  const auto advanced = [&] { return course().progress().round() > first_round; };
  const auto stopping = [&] {
    return stopping_ || (MonotonicNow() >= deadline_ && (advanced() || !course().reviewing()));
  };
  while (!course().finished() || course().state().evaluation_due() ||
         course().state().checkpoint_due()) {
    const uint64_t samples = course().progress().samples();
    const bool droppable = !order_.has_max_time() || advanced();
    ASSIGN_OR_RETURN(const FixedMesh::Outcome outcome, mesh.Advance(stopping, droppable));
    if (outcome.elapsed && !order_.profile().empty()) {
      profile_.seconds.push_back(absl::ToDoubleSeconds(*outcome.elapsed));
      profile_.waiting_seconds.push_back(absl::ToDoubleSeconds(outcome.waited));
      profile_.samples.push_back(course().progress().samples() - samples);
    }
    const bool trained = outcome.elapsed.has_value();
    const bool show =
        trained && (MonotonicNow() >= shown_at_ + kProgressPeriod || course().finished());
    if (show || (trained && (outcome.stop || !course().state().line_open())))
      RETURN_IF_ERROR(state_->SettleLoss());
    if (show) shown_at_ = MonotonicNow();
    if (first() && !trained) ShowEvaluation();
    if (first() && show) ShowProgress();
    if (outcome.checkpoint || outcome.stop) RETURN_IF_ERROR(Checkpoint());
    if (outcome.stop) break;
  }
  return absl::OkStatus();
}

void LaunchedRank::ShowEvaluation() const {
  const v1::MeshProgress& progress = course().progress();
  if (progress.has_eval() && progress.eval().round() == progress.round() &&
      !course().state().checkpoint_due()) {
    std::cerr << "evaluated " + DescribeEvaluation(progress.eval()) + "\n";
  }
}

void LaunchedRank::ShowProgress() const {
  const v1::MeshProgress& progress = course().progress();
  std::cerr << absl::StrFormat(
      "%s %d of %d: training loss %.4f\n", StepsTogether(spec_) ? "step" : "round",
      progress.round(),
      TotalRounds(spec_, {record_.data().train_samples(), progress.round(), progress.samples()}),
      progress.train_loss());
}

absl::Status LaunchedRank::Checkpoint() {
  if (course().progress().round() == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const uint32_t digest,
                   state_->Save(first() ? folder_->Scratch() : Path(), *group_));
  const std::vector<v1::RoundMetrics> lines = state_->TakeEarlierLines();
  record_.set_digest(digest);
  *record_.mutable_tracker() = course().state();
  return first() ? folder_->Add(record_, lines) : absl::OkStatus();
}

std::string LaunchedRank::DataDigest() const {
  return Sha256Hex(absl::StrCat(record_.init_crc(), " ", record_.data().SerializeAsString()));
}

absl::Status LaunchedRank::Stage(const internal::LaunchRecord& record, const Path& folder) const {
  v1::DownloadHeader header;
  *header.mutable_status() = StatusOfLaunch(spec_, record, devices_);
  header.mutable_status()->set_state(v1::JOB_STATE_SUCCEEDED);
  *header.mutable_job() = order_.job();
  *header.mutable_input_shape() = record.data().shape();
  header.set_classes(record.data().classes());
  *header.mutable_data() = record.data();
  RETURN_IF_ERROR(MakeFolders(folder));
  RETURN_IF_ERROR(folder_->Export(record, folder));
  ASSIGN_OR_RETURN(Attachments attachments, AttachmentsOf(workload_));
  if (!workload_.module.empty()) attachments[std::string(kModuleTensor)] = workload_.module;
  return CompleteResults(header, attachments, folder);
}

absl::Status LaunchedRank::Conclude(bool done) {
  v1::JobStatus status = StatusOfLaunch(spec_, record_, devices_);
  if (!done) {
    status.set_state(v1::JOB_STATE_PAUSED);
    status.set_reason(stopping_ || !order_.has_max_time() ? "a signal stopped it"
                                                          : "its --max-time is over");
    std::cerr << absl::StrCat("Stopped at round ", status.round(), ", as ", status.reason(),
                              ". The same command goes on from there.\n");
    return results_->WriteSummaryAlone(status);
  }
  if (const std::string why = WhyUnsound(status.eval()); !why.empty()) {
    status.set_state(v1::JOB_STATE_FAILED);
    status.set_reason(why);
    RETURN_IF_ERROR(results_->WriteSummaryAlone(status));
    return absl::FailedPreconditionError(why);
  }
  ASSIGN_OR_RETURN(const Path staging, results_->Stage());
  RETURN_IF_ERROR(Stage(folder_->latest(), staging));
  if (const auto best = folder_->Best();
      best && best->tracker().progress().round() < status.round()) {
    const absl::Status staged = Stage(*best, staging / kBestFolder);
    if (!absl::IsDataLoss(staged)) RETURN_IF_ERROR(staged);
    if (!staged.ok()) {
      Discard(staging / kBestFolder);
      std::cerr << absl::StrCat("warning: there is no best/ beside it: ", staged.message(), "\n");
    }
    *status.mutable_best_eval() = best->tracker().progress().eval();
  }
  RETURN_IF_ERROR(results_->PublishStaged(DataDigest()));
  last_words_ = DescribeResults(order_.job(), status, order_.out());
  return absl::OkStatus();
}

}  // namespace regatta
