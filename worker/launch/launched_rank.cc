#include "worker/launch/launched_rank.h"

#include <unistd.h>

#include <atomic>
#include <iostream>
#include <limits>
#include <thread>

#include "absl/strings/str_cat.h"
#include "common/base/command_line.h"
#include "common/base/detached_stderr.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/agreement.h"
#include "common/json/print_message.h"
#include "common/results/preprocess_file.h"
#include "engine/fixed/fixed_quorum.h"
#include "engine/mesh/schedule_anchor.h"
#include "worker/launch/launch_archive.h"
#include "worker/launch/launch_report.h"
#include "worker/launch/launch_results.h"
#include "worker/launch/secret.h"

namespace regatta {
namespace {

constexpr absl::Duration kProgressPeriod = absl::Seconds(2);

// InvalidArgument means bad usage, which only a mistake in what the user typed should give.
absl::Status AsFailure(const absl::Status& status) {
  return absl::IsInvalidArgument(status) ? absl::FailedPreconditionError(status.message()) : status;
}

// The work of one rank, in order: it meets the others, loads its data, finds where to start,
// trains, and ends the launch.
class LaunchedRank {
 public:
  LaunchedRank(const internal::LaunchOrder& order, RankTrainer& trainer)
      : order_(order), trainer_(trainer), plan_(order.job()) {
    if (order.has_max_time()) deadline_ = MonotonicNow() + FromProto(order.max_time());
  }

  // Cancelled means that the launch has checkpointed and stopped before the job's end.
  absl::Status Run() {
    if (first()) RETURN_IF_ERROR(OpenFolders());
    RETURN_IF_ERROR(Connect());
    RETURN_IF_ERROR(AsFailure(LoadData()));
    plan_ = PlanOfLaunch(trainer_.job(), record_.data().train_samples());
    profile_.idle_bytes = trainer_.PeakMemory();
    ASSIGN_OR_RETURN(Replicable* const replicable, trainer_.Build(plan_, record_.data()));
    ASSIGN_OR_RETURN(TensorSource start, FindStart());
    training_ = true;
    RETURN_IF_ERROR(AsFailure(Train(*replicable, std::move(start))));
    if (!order_.profile().empty()) RETURN_IF_ERROR(profile_.Write(order_, trainer_.PeakMemory()));
    return Conclude();
  }

  // Call this once Run has ended, in whatever way.
  void LetGoOfResults() {
    const bool unused = folder_ != nullptr && folder_->empty();
    folder_.reset();
    if (unused) results_->Abandon();
    results_.reset();
  }

  // Asks the rank to checkpoint and stop. May be called from any thread. Returns false if the rank
  // is not training, so that there is nothing to wait for.
  bool Stop() {
    stopping_ = true;
    return training_;
  }

  // What to print on stdout at the end.
  const std::string& last_words() const { return last_words_; }

 private:
  bool first() const { return order_.place().rank() == 0; }

  absl::Status OpenFolders() {
    ASSIGN_OR_RETURN(results_, ResultsFolder::Open(order_.out(), ClaimantOf(order_)));
    ASSIGN_OR_RETURN(CheckpointFolder folder, CheckpointFolder::Open(order_.out()));
    folder_ = std::make_unique<CheckpointFolder>(std::move(folder));
    Discard(results_->path() / kCheckpointsFolder / kLaunchPaused);
    // A folder that has checkpoints is claimed only in Resume. Checkpoints without a claim are of
    // format 1, and may turn out to be another job's.
    return folder_->empty() ? results_->Claim() : absl::OkStatus();
  }

  absl::Status Connect() {
    const internal::LaunchPlace& place = order_.place();
    Seat seat{static_cast<int>(place.rank()), static_cast<int>(place.size()), "", nullptr};
    Meeting meeting;
    if (seat.size > 1) {
      ASSIGN_OR_RETURN(meeting, Meet(order_));
      ASSIGN_OR_RETURN(std::string secret, ObtainLaunchSecret(order_));
      ASSIGN_OR_RETURN(std::unique_ptr<LaunchStore> store, trainer_.OpenStore(meeting));
      seat.host = meeting.host;
      ASSIGN_OR_RETURN(
          seat.rendezvous,
          OpenSignedRendezvous(std::move(store), seat.rank, seat.size,
                               FromProto(order_.job().timeouts().stall()), std::move(secret)));
    }
    ASSIGN_OR_RETURN(group_, trainer_.Connect(seat));
    ASSIGN_OR_RETURN(devices_,
                     FromAllRanks(order_.config().device().name().substr(0, 200), *group_));
    if (first()) {
      std::cerr << absl::StrCat(Counted(place.size(), "rank"),
                                place.launcher() == "none" ? "" : " under " + place.launcher(),
                                ", on ", devices_[0], "\n");
    }
    return absl::OkStatus();
  }

  // Rank 0's record or its error, on every rank.
  absl::StatusOr<internal::LaunchRecord> RecordOfFirstRank(
      const absl::StatusOr<internal::LaunchRecord>& own) {
    ASSIGN_OR_RETURN(const std::string bytes,
                     FromFirstRank(own.ok() ? absl::StatusOr<std::string>(own->SerializeAsString())
                                            : own.status(),
                                   *group_));
    internal::LaunchRecord record;
    if (record.ParseFromString(bytes)) return record;
    return absl::DataLossError("rank 0's record arrived damaged");
  }

  absl::Status LoadData() {
    const internal::LaunchRecord none;
    ASSIGN_OR_RETURN(expected_,
                     RecordOfFirstRank(first() ? folder_->Peek(order_).value_or(none) : none));
    ASSIGN_OR_RETURN(const v1::DataSummary own,
                     trainer_.LoadData(expected_.has_job() ? &expected_ : nullptr));
    ASSIGN_OR_RETURN(const std::vector<v1::DataSummary> all, MessagesOfAllRanks(own, *group_));
    Sites ranks;
    for (const v1::DataSummary& summary : all)
      ranks.emplace_back(FixedQuorum::NameOf(static_cast<int>(ranks.size())), summary);
    // Only rank 0 need have the starting weights.
    const bool given = first() && order_.job().model().has_init_from();
    ASSIGN_OR_RETURN(const std::string earlier,
                     FromFirstRank(given ? PreprocessBeside(order_.init_from()) : "", *group_));
    *record_.mutable_job() = order_.job();
    v1::DataSummary& agreed = *record_.mutable_data();
    ASSIGN_OR_RETURN(agreed, CombineData(trainer_.job(), ranks, earlier));
    for (const std::string& note : agreed.notes()) {
      if (first()) std::cerr << "data: " + Printable(note) + "\n";
    }
    for (const v1::DataSummary& summary : all) {
      if (IsLocal(order_.job()))
        agreed.set_fingerprint(Crc32(absl::StrCat(summary.fingerprint()), agreed.fingerprint()) |
                               1);
    }
    return trainer_.Adopt(agreed);
  }

  std::string InitFrom() const {
    return "model.init_from " + Quoted(order_.job().model().init_from());
  }

  // Prepares to go on from `stored`, whose job may have had another length or another number of
  // ranks.
  absl::Status GoOnFrom(const internal::LaunchRecord& stored) {
    internal::TrackerState& state = *record_.mutable_tracker() = stored.tracker();
    const uint64_t samples = record_.data().train_samples();
    const JobCounters so_far{samples, state.progress().round(), state.progress().samples()};
    const bool has_end = trainer_.schedule_has_end();
    *state.mutable_schedule() =
        MoveAnchor(state.schedule(), PlanOfLaunch(stored.job(), samples), plan_, so_far, has_end);
    const internal::ScheduleAnchor& anchor = state.schedule();
    const bool spent = has_end && anchor.total() > 0 && anchor.position() >= anchor.total() &&
                       so_far.round < TotalRounds(plan_, so_far);
    if (spent && HasOptimizer(order_.job()) &&
        order_.job().optimizer().schedule().cosine().min_lr() == 0) {
      return absl::InvalidArgumentError(
          "optimizer.schedule: the checkpoint's cosine has reached a rate of 0, and a schedule "
          "never goes back, so more steps would change nothing. Start a new job from these results "
          "with model.init_from.");
    }
    const auto joined = [](const v1::JobSpec& job) {
      return uint64_t{job.batch_size()} * job.workers().count();
    };
    std::string text = absl::StrCat("Going on from round ", so_far.round, ".");
    if (plan_.steps_together() && joined(stored.job()) != joined(order_.job())) {
      absl::StrAppend(&text, " The joined batch was ", joined(stored.job()), ", and is now ",
                      joined(order_.job()), ".");
    }
    if (spent) text += " Its schedule has ended, so the rate stays at its last, which may be tiny.";
    std::cerr << text + "\n";
    return absl::OkStatus();
  }

  // For a launch that starts afresh. Fails if a script has sized its schedule by a checkpoint that
  // it expected to go on from.
  absl::Status CheckFreshSchedule() const {
    if (HasOptimizer(order_.job()) || !trainer_.schedule_has_end() || !expected_.has_job())
      return absl::OkStatus();
    if (JobDifference(expected_.job(), order_.job(), /*overwrite=*/true).empty() &&
        expected_.data().train_samples() == record_.data().train_samples() &&
        expected_.tracker().schedule().total() == 0) {
      return absl::OkStatus();
    }
    return absl::FailedPreconditionError(
        "run.total_steps has given the length of a checkpoint that then proved damaged or another "
        "job's, and is now set aside. Start the same command again, and it begins afresh.");
  }

  // Runs on rank 0. Opens the starting weights, and the checkpoint if there is one.
  absl::StatusOr<internal::LaunchRecord> Resume(std::optional<TensorReader>& given,
                                                TensorSource& checkpoint) {
    if (order_.job().model().has_init_from()) {
      absl::StatusOr<TensorReader> reader = TensorReader::OpenGiven(order_.init_from());
      RETURN_IF_ERROR(Prefixed(InitFrom(), reader.status()));
      ASSIGN_OR_RETURN(const uint32_t crc, reader->Verify());
      record_.set_init_crc(crc);
      given = *std::move(reader);
    }
    if (!order_.accept_edits()) record_.set_script_digest(order_.script_digest());
    ASSIGN_OR_RETURN(std::optional<CheckpointFolder::Checkpoint> stored,
                     folder_->Resume(record_, order_.overwrite()));
    record_.set_script_digest(order_.script_digest());
    RETURN_IF_ERROR(results_->CheckData(DataDigestOf(record_)));
    if (stored) {
      RETURN_IF_ERROR(GoOnFrom(stored->record));
      checkpoint = FromFile(std::move(stored->tensors));
    } else {
      RETURN_IF_ERROR(CheckFreshSchedule());
    }
    RETURN_IF_ERROR(results_->Claim());
    return record_;
  }

  // The tensors to start from, with record_ set to go with them.
  absl::StatusOr<TensorSource> FindStart() {
    std::optional<TensorReader> given;
    absl::StatusOr<TensorSource> start = TensorSource();
    ASSIGN_OR_RETURN(record_, RecordOfFirstRank(first() ? Resume(given, *start) : record_));
    if (PrintMessage(record_.job(), JsonStyle::kSettings) !=
        PrintMessage(order_.job(), JsonStyle::kSettings)) {
      return absl::InvalidArgumentError(
          "its job differs from rank 0's. Give every rank the same file and --set.");
    }
    if (record_.tracker().progress().round() == 0) {
      start = trainer_.Beginning(std::move(given), first() ? folder_->Scratch() : Path());
      if (!start.ok() && order_.job().model().has_init_from())
        start = Prefixed(InitFrom(), start.status());
    }
    return TensorsOfFirstRank(start, *group_);
  }

  absl::Status Train(Replicable& replicable, TensorSource start) {
    const v1::MeshProgress& beginning = record_.tracker().progress();
    std::unique_ptr<MeshSession> session;
    // However short its --max-time, a launch trains a round. It would otherwise be requeued for
    // ever.
    const auto advanced = [&] { return session->tracker().progress().round() > beginning.round(); };
    const auto late = [&] {
      return MonotonicNow() >= deadline_ && (advanced() || !session->tracker().evaluating());
    };
    FixedQuorum quorum(*group_, beginning.version(),
                       {.stop = [&] { return stopping_ || late(); },
                        .may_drop = [&] { return !order_.has_max_time() || advanced(); }});
    LaunchArchive archive(folder_.get(), record_, std::move(start));
    Replica::Orders orders{plan_, record_.data(), {}, record_.tracker(), /*fixed_ranks=*/true};
    orders.identity.mutable_replica()->set_worker(FixedQuorum::NameOf(group_->rank()));
    session = std::make_unique<MeshSession>(
        std::move(orders), tracker_,
        MeshSession::Surroundings{.quorum = quorum,
                                  .archive = archive,
                                  .replicable = replicable,
                                  .tick = [](absl::Duration /*rest*/) { return absl::OkStatus(); },
                                  .enter = [](std::string_view /*phase*/) {}});
    absl::Status trained = TakeSteps(*session, replicable);
    session.reset();
    return trained;
  }

  absl::Status TakeSteps(MeshSession& session, Replicable& replicable) {
    while (true) {
      ASSIGN_OR_RETURN(const bool has_share, session.Begin());
      if (!has_share) return absl::OkStatus();
      ProgressTracker& tracker = session.tracker();
      const JobCounters before = tracker.counters();
      const bool evaluation_due = tracker.state().evaluation_due();
      const absl::Time start = MonotonicNow();
      const absl::Duration waited = trainer_.Waited();
      if (const absl::Status stepped = replicable.Step(session); !stepped.ok()) {
        RETURN_IF_ERROR(session.Abort(stepped));
      } else if (tracker.progress().round() > before.round) {
        if (!order_.profile().empty()) {
          profile_.Add(MonotonicNow() - start, trainer_.Waited() - waited,
                       tracker.progress().samples() - before.samples);
        }
        RETURN_IF_ERROR(AfterRound(tracker, session.pausing()));
      } else if (evaluation_due && !tracker.state().evaluation_due()) {
        const v1::MeshProgress& progress = tracker.progress();
        if (first()) std::cerr << DescribeLaunchEvaluation(progress);
        const std::string why = WhyUnjudged(plan_.job(), progress.eval(), progress.best_eval());
        if (!why.empty()) return absl::FailedPreconditionError(why);
      }
    }
  }

  absl::Status AfterRound(ProgressTracker& tracker, bool pausing) {
    const bool show = MonotonicNow() >= shown_at_ + kProgressPeriod || tracker.finished();
    if (show || pausing || !tracker.state().line_open()) RETURN_IF_ERROR(trainer_.Settle(tracker));
    if (show) shown_at_ = MonotonicNow();
    if (first() && show) std::cerr << DescribeLaunchProgress(plan_, tracker);
    return absl::OkStatus();
  }

  // Rank 0 does `work`. A launcher ends all the ranks once one exits with an error or with 75, so
  // none may go on before that is done.
  absl::Status OnFirstRank(const std::function<absl::Status()>& work) {
    const absl::Status done = first() ? work() : absl::OkStatus();
    const absl::Status heard =
        FromFirstRank(done.ok() ? absl::StatusOr<std::string>("") : done, *group_).status();
    FromAllRanks("", *group_).status().IgnoreError();
    return heard;
  }

  absl::Status Conclude() {
    const auto end = [this] { return LaunchEnd{order_, plan_, *folder_, *results_, devices_}; };
    if (tracker_ == nullptr || !tracker_->finished() || tracker_->state().evaluation_due()) {
      if (tracker_ != nullptr) *record_.mutable_tracker() = tracker_->state();
      const bool signalled = stopping_ || !order_.has_max_time();
      RETURN_IF_ERROR(OnFirstRank([&] {
        return end().WritePaused(record_, signalled ? "a signal stopped it"
                                          : order_.job().has_time_limit()
                                              ? "its time is over"
                                              : "its --max-time is over");
      }));
      return absl::CancelledError();
    }
    RETURN_IF_ERROR(OnFirstRank([&] { return end().CheckSound(); }));
    ASSIGN_OR_RETURN(const Attachments attachments,
                     trainer_.Finish(folder_.get(), tracker_->progress()));
    if (first()) {
      ASSIGN_OR_RETURN(last_words_, end().WriteResults(attachments));
    }
    return absl::OkStatus();
  }

  const internal::LaunchOrder& order_;
  RankTrainer& trainer_;
  Plan plan_;
  absl::Time deadline_ = absl::InfiniteFuture();
  std::atomic<bool> training_ = false;
  std::atomic<bool> stopping_ = false;
  // Only rank 0 has these two.
  std::unique_ptr<ResultsFolder> results_;
  std::unique_ptr<CheckpointFolder> folder_;
  HostGroup* group_ = nullptr;
  std::vector<std::string> devices_;
  // The latest checkpoint of this job, as it seemed before the data was read. It may be empty.
  internal::LaunchRecord expected_;
  // What the launch starts from.
  internal::LaunchRecord record_;
  // How far the launch has got. It is set once the session has ended.
  std::unique_ptr<ProgressTracker> tracker_;
  LaunchProfile profile_;
  absl::Time shown_at_ = absl::InfinitePast();
  std::string last_words_;
};

// Ends a rank that `signal`, or with zero its time limit, has stopped before the job's end.
[[noreturn]] void ExitStopped(const Path& out, int signal) {
  if (signal == SIGINT) _exit(128 + signal);
  // torchrun hides the exit code. If rank 0 has not made the folder yet, there is no marker either.
  WriteWholeFile(out / kCheckpointsFolder / kLaunchPaused, "").IgnoreError();
  _exit(kExitRequeue);
}

// Launchers repeat their signals, so only a second Ctrl-C cuts a checkpoint short.
[[noreturn]] void WatchSignals(LaunchedRank& rank, const Path& out, std::atomic<int>& first) {
  const sigset_t signals = LaunchSignals();
  for (int signal = 0;;) {
    sigwait(&signals, &signal);
    const int earlier = first;
    if (earlier == 0) first = signal;
    if (!rank.Stop() || (earlier == SIGINT && signal == SIGINT)) ExitStopped(out, signal);
  }
}

}  // namespace

sigset_t LaunchSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGTERM, SIGUSR1, SIGINT}) sigaddset(&signals, signal);
  return signals;
}

Plan PlanOfLaunch(v1::JobSpec job, uint64_t epoch_size) {
  if (!job.strategy().has_single()) return Plan(job);
  const v1::Strategy::Single single = job.strategy().single();
  v1::Strategy::Ddp& ddp = *job.mutable_strategy()->mutable_ddp();
  if (single.has_steps()) ddp.set_steps(single.steps());
  if (single.has_epochs()) ddp.set_epochs(single.epochs());
  // `single` counts these intervals in the unit of its length, except that 1 always means each
  // epoch. `ddp` counts them in steps.
  const auto in_steps = [&](uint64_t every) {
    const uint64_t unit =
        single.has_epochs() || every == 1 ? DivideRoundingUp(epoch_size, job.batch_size()) : 1;
    return std::min<uint64_t>(every * unit, std::numeric_limits<uint32_t>::max());
  };
  job.mutable_evaluation()->set_every_rounds(in_steps(job.evaluation().every_rounds()));
  if (job.checkpoint().has_every_rounds()) {
    job.mutable_checkpoint()->set_every_rounds(in_steps(job.checkpoint().every_rounds()));
  }
  Plan plan(job);
  plan.alone = true;
  return plan;
}

void RunRank(const internal::LaunchOrder& order, RankTrainer& trainer) {
  std::signal(SIGPIPE, SIG_IGN);
  DetachStderr();
  LaunchedRank rank(order, trainer);
  std::atomic<int> signal = 0;
  std::thread([&] { WatchSignals(rank, order.out(), signal); }).detach();

  absl::Status status = trainer.Guarded([&] { return rank.Run(); });
  rank.LetGoOfResults();
  FlushStderr();
  std::cout.clear();
  std::cout << rank.last_words() << std::flush;
  // Threads of the trainer and of its group may still be running, so nothing is destroyed.
  if (absl::IsCancelled(status)) ExitStopped(order.out(), signal);
  if (!status.ok() && order.place().size() > 1) {
    status = Prefixed(absl::StrCat("rank ", order.place().rank()), status);
  }
  const int code = ExitCode(status);
  FlushStderr();
  _exit(code);
}

}  // namespace regatta
