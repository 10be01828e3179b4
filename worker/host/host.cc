#include "worker/host/host.h"

#include <cmath>
#include <iostream>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/description.h"
#include "common/job/encoding.h"
#include "common/job/row_floor.h"
#include "worker/daemon/privacy.h"
#include "worker/host/failures.h"
#include "worker/host/script_folders.h"
#include "worker/host/welcome.h"

namespace regatta {
namespace {

constexpr absl::Duration kIdlePoll = absl::Milliseconds(100);
// How long a script may stay stopped, as by SIGSTOP.
constexpr absl::Duration kFrozenLimit = absl::Seconds(5);
constexpr uint64_t kMaxStateBytes = uint64_t{256} << 30;

// The status that ends the script when nothing has gone wrong.
absl::Status Over() { return absl::CancelledError(); }

uint32_t Floor(const HubSession& session) {
  const internal::TrainerConfig& config = session.daemon().config();
  return KeepsOutput(session.job(), config) ? config.min_rows() : 0;
}

uint32_t FormatOf(const v1::Assignment& assignment) {
  return assignment.has_data() ? assignment.data().format() : kDataFormat;
}

}  // namespace

Host::Host(HubSession& session)
    : session_(session),
      slot_(session.assignment().slot()),
      watchdog_(MonotonicNow(), "the script"),
      states_(session) {}

absl::Status Host::Start() {
  session_.Enter("loading");
  RETURN_IF_ERROR(CheckId(session_.assignment().job_id()));
  if (IsScript(session_.job())) RETURN_IF_ERROR(PrepareOutputFolder(session_));
  if (config().has_caller()) {
    ASSIGN_OR_RETURN(script_, ScriptProcess::Lend(kCallerSocket));
  } else {
    ASSIGN_OR_RETURN(const ScriptPlace place, PlaceScript(session_));
    ASSIGN_OR_RETURN(script_,
                     ScriptProcess::Start(config().python(), place.script, place.working_folder));
  }
  return absl::OkStatus();
}

void Host::Run() {
  if (const absl::Status started = Start(); !started.ok()) return FailTask(started);
  link_ = std::make_unique<ScriptLink>(script_->socket(), std::bind_front(&Host::WatchCalls, this));
  // This answers calls from within the loop. A schedule that has an end is made before the loop, so
  // `counted_` is left alone.
  link_->OnCountSteps([this](const internal::Declaration& declared) {
    return regatta::CountSteps(session_.plan(), declared,
                               session_.assignment().data().train_samples());
  });
  if (session_.plan().mesh)
    mesh_ =
        std::make_unique<ScriptMesh>(session_, *link_, [this] { return Watch(/*moved=*/true); });
  absl::Status status;
  while (status.ok()) {
    absl::StatusOr<internal::Call> call = link_->Receive();
    status = call.ok() ? Serve(*call) : call.status();
  }
  // The script's peers should not have to wait for its process to end.
  if (mesh_ != nullptr) mesh_->Leave();
  // A script closes its socket a moment before its process ends.
  while (absl::IsUnavailable(status) && script_->is_child() && !script_->Await(kIdlePoll)) {
    if (const absl::Status watched = Watch(false); !watched.ok()) status = watched;
  }
  Conclude(status);
}

absl::Status Host::Watch(bool moved) {
  if (session_.daemon().hung_up()) return Over();
  if (script_->Await(absl::ZeroDuration())) return absl::UnavailableError("the script has ended.");
  // Takes up the latest task, so that a failure while the script loads is reported against that
  // task.
  if (!on_duty_ && !failed_) session_.Begin(absl::ZeroDuration());
  session_.Tick();
  const absl::Time now = MonotonicNow();
  const bool stopped = script_->Stopped();
  // A stopped caller does not count as a stall, because the daemon leaves the cluster for as long
  // as its caller is stopped.
  if (moved || (stopped && !script_->is_child())) ++moves_;
  if (!stopped || !script_->is_child()) watchdog_.OnPulse(moves_, now);
  const std::optional<std::string> verdict = watchdog_.Check(
      /*has_task=*/true, {kFrozenLimit, FromProto(session_.job().timeouts().stall())}, now);
  if (!verdict) return absl::OkStatus();
  const std::vector<std::string> stack = script_->Interrupt();
  std::vector<std::string> lines;
  lines.reserve(stack.size());
  for (const std::string& line : stack) lines.push_back(Printable(line));
  if (IsScript(session_.job())) {
    for (const std::string& line : lines) std::cerr << line << '\n';
  } else {
    session_.daemon().Note(lines);
  }
  return absl::DeadlineExceededError(*verdict + PlaceInStack(stack));
}

absl::Status Host::WatchCalls(bool moved) {
  if (mesh_ == nullptr || !mesh_->LostShards()) return Watch(moved);
  script_->GiveUp();
  return Over();
}

void Host::Conclude(const absl::Status& end) {
  const std::optional<int> exit = script_->Await(absl::ZeroDuration());
  const bool ended = absl::IsUnavailable(end);
  if (absl::IsCancelled(end) || failed_ || (ended && !exit)) {
    // A caller that has hung up is given the task again, unless it has gone for good.
    if (ended && !exit && !failed_) absl::SleepFor(kIdlePoll);
    return;
  }
  const bool finishing = on_duty_ && session_.task().has_finish();
  if (ended && exit == 0 && finishing) {
    script_.reset();
    return FailTask(session_.busy() ? CommitOutputs(session_) : absl::OkStatus());
  }
  // The task in hand may have given way to another, which would meet the same end.
  session_.Begin(absl::ZeroDuration());
  const char* stage = finishing   ? "after its loop"
                      : welcomed_ ? "before its loop had ended"
                                  : "before it called regatta.init";
  FailTask(ended && exit ? absl::InternalError(TellExit(*exit, stage)) : end);
}

void Host::FailTask(const absl::Status& error) {
  if (error.ok() || absl::IsAborted(error) || !session_.busy()) return;
  v1::TaskFailure failure;
  failure.set_error(error.message());
  failure.set_permanent(absl::IsFailedPrecondition(error));
  failure.set_transient(absl::IsResourceExhausted(error));
  failure.mutable_intact_states()->Assign(states_.intact().begin(), states_.intact().end());
  session_.Fail(failure, /*fatal=*/false);
}

Host::Reply Host::Outcome(const absl::Status& status) {
  FailTask(status);
  Reply reply;
  reply.answer.set_dropped(!status.ok() || (on_duty_ && !session_.busy()));
  return reply;
}

absl::Status Host::Serve(internal::Call& call) {
  if (session_.daemon().hung_up()) return Over();
  absl::StatusOr<Reply> reply = Reply();
  if (call.has_hello()) {
    reply = Welcome(call.hello());
  } else if (call.has_count_steps()) {
    reply->answer.set_steps(CountSteps(call.count_steps()));
  } else if (call.has_connect() && mesh_ != nullptr) {
    reply = Connect();
  } else if (call.has_final_weights() && mesh_ != nullptr && data_) {
    reply = Outcome(mesh_->LoadLastRound(*data_, /*whole=*/true));
  } else if (call.has_doubt()) {
    RETURN_IF_ERROR(WatchCalls(/*moved=*/true));
  } else if (call.has_declare()) {
    reply = Declare(std::move(*call.mutable_declare()));
  } else if (call.has_fail()) {
    TakeFailure(call.fail());
  } else if (call.has_tick()) {
    session_.Tick(call.tick());
    reply = Outcome(absl::OkStatus());
    reply->answer.set_snapshot_due(round_ && round_->SnapshotDue());
  } else if (call.has_next()) {
    reply = NextDuty(call.next());
  } else if (call.has_all_tests() && data_) {
    *reply->answer.mutable_batches() = data_->TestBatches(0, std::numeric_limits<uint64_t>::max());
  } else if (call.has_batches()) {
    reply = NextBatches(call.batches());
  } else if (call.has_save() || call.has_commit()) {
    reply = TakeWork(call.has_save() ? call.save() : call.commit(), call.has_commit());
  } else {
    return absl::InternalError("the script has made a call that fits no task.");
  }
  RETURN_IF_ERROR(reply.status());
  // The time that the host has taken must not count as a stall of the script.
  watchdog_.OnPulse(++moves_, MonotonicNow());
  RETURN_IF_ERROR(link_->Send(std::move(reply->answer), std::move(reply->raw)));
  // After an exception a caller goes on, whereas a script that is the host's child is started
  // again.
  return failed_ && script_->is_child() ? Over() : absl::OkStatus();
}

absl::StatusOr<Host::Reply> Host::Welcome(const internal::Hello& hello) {
  Reply reply;
  internal::Welcome& welcome = *reply.answer.mutable_welcome();
  ASSIGN_OR_RETURN(welcome, WelcomeFor(hello, session_.plan(), config()));
  welcomed_ = true;
  welcome.set_job_id(session_.assignment().job_id());
  welcome.set_slot(slot_);
  *welcome.mutable_init_layout() = session_.assignment().init_layout();
  welcome.set_out_dir(OutputFolder(session_));
  welcome.set_main(session_.daemon().main());
  welcome.set_min_rows(Floor(session_));
  welcome.set_guards_state(IsLocal(session_.job()) && Floor(session_) > 0);
  return reply;
}

uint64_t Host::CountSteps(const internal::Declaration& declared) {
  const uint64_t steps =
      regatta::CountSteps(session_.plan(), declared, session_.assignment().data().train_samples());
  counted_ = {declared, steps};
  return steps;
}

absl::StatusOr<Host::Reply> Host::Connect() {
  while (true) {
    while (!session_.busy() && !session_.Begin(kIdlePoll)) RETURN_IF_ERROR(Watch(/*moved=*/true));
    // For any task but Replicate, the model is not sharded.
    if (!session_.task().has_replicate()) return Reply();
    on_duty_ = true;
    const absl::Status joined = mesh_->Connect();
    if (joined.ok() || link_->walked_away()) return Reply();
    RETURN_IF_ERROR(link_->broken());
    FailTask(joined);
    on_duty_ = false;
  }
}

Host::Reply Host::Declare(internal::Declaration declared) {
  round_.reset();
  absl::StatusOr<ScriptData> data = ScriptData::Accept(
      session_.plan(), FormatOf(session_.assignment()), std::move(declared), Floor(session_));
  Reply reply;
  if (data.ok()) {
    *reply.answer.mutable_selection() = data_.emplace(*std::move(data)).Selection();
  } else {
    reply.answer.set_refusal(data.status().message());
  }
  return reply;
}

absl::StatusOr<Host::Reply> Host::NextDuty(uint32_t digest) {
  if (!data_) return absl::InternalError("the script asks for a task, but has declared no model.");
  ScriptData& data = *data_;
  data.SetDigest(digest, session_.assignment().job_id());
  round_.reset();
  // A script that has sharded its model has taken up its task already.
  on_duty_ = mesh_ != nullptr && mesh_->connected();
  failed_ = false;
  while (true) {
    if (!session_.busy()) session_.Enter("idle");
    while (!session_.busy() && !session_.Begin(kIdlePoll)) RETURN_IF_ERROR(Watch(/*moved=*/true));
    if (NeedsFreshScript(data)) return Over();
    absl::StatusOr<std::optional<Reply>> prepared = Prepare(data);
    if (prepared.ok() && prepared->has_value()) {
      on_duty_ = true;
      return std::move(*prepared).value_or(Reply());
    }
    round_.reset();
    RETURN_IF_ERROR(link_->broken());
    // The script's next call reports its exception, which belongs to the task in hand.
    if (link_->walked_away()) return Reply();
    FailTask(prepared.status());
    on_duty_ = false;
  }
}

bool Host::NeedsFreshScript(const ScriptData& data) const {
  const v1::Assignment& assignment = session_.assignment();
  const v1::Task& task = session_.task();
  if ((IsLocal(session_.job()) && assignment.slot() != slot_) ||
      FormatOf(assignment) != data.summary().format() ||
      (task.has_initialize() && (touched_weights_ || (mesh_ != nullptr && mesh_->has_shards())))) {
    return true;
  }
  if (!task.has_replicate()) return false;
  const bool miscounted =
      counted_ && counted_->second != regatta::CountSteps(session_.plan(), counted_->first,
                                                          assignment.data().train_samples());
  return miscounted || !mesh_->CanReplicate();
}

absl::Status Host::FetchModel(const ScriptData& data) {
  touched_weights_ = true;
  if (global_digest_ == session_.task().model_digest()) return absl::OkStatus();
  session_.Enter("fetching");
  global_digest_.reset();
  RETURN_IF_ERROR(
      session_.Fetch(HubSession::Wanted::kModel, std::bind_front(&HostTensors::Receive, &global_)));
  if (const absl::Status same = CheckSameLayout(global_.layout, data.model()); !same.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat("this worker's model differs from the job's: ", same.message(),
                     " Give every worker the same model."));
  }
  global_digest_ = session_.task().model_digest();
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Host::Reply>> Host::Prepare(ScriptData& data) {
  const v1::Task& task = session_.task();
  v1::TaskResult result;
  if (task.has_describe()) {
    *result.mutable_data() = data.summary();
  } else {
    // A script that was started again may have found other data than it described.
    RETURN_IF_ERROR(session_.CheckData(data.summary()));
  }
  if (task.has_describe() || (task.has_evaluate() && data.summary().test_samples() == 0)) {
    RETURN_IF_ERROR(session_.Commit(result));
    return std::nullopt;
  }
  Reply reply;
  internal::Duty& duty = *reply.answer.mutable_duty();
  *duty.mutable_task() = task;
  duty.set_main(task.has_finish() ? task.finish().main() : session_.daemon().main());
  if (task.has_initialize() && session_.job().model().has_init_from()) {
    session_.Enter("fetching");
    touched_weights_ = true;
    RETURN_IF_ERROR(session_.Fetch(HubSession::Wanted::kModel,
                                   std::bind_front(&HostTensors::Receive, &received_)));
    *duty.mutable_given() = ToProto(received_.layout);
    reply.raw = received_.View().values;
  }
  if (task.has_initialize() || task.has_pool()) return reply;
  if (mesh_ != nullptr) return PrepareInMesh(data, std::move(reply));
  if (!task.has_train() && !task.has_evaluate() && !task.has_finish())
    return absl::FailedPreconditionError("this worker does not know the task. Upgrade it.");

  RETURN_IF_ERROR(FetchModel(data));
  reply.raw = global_.View().values;
  const uint64_t done = task.train().from_round() + task.evaluate().round() + task.finish().round();
  duty.set_step(std::llround(data.Steps(0, done).end));
  if (task.has_train()) {
    ASSIGN_OR_RETURN(const auto rest, round_.emplace(session_, data, states_).Begin(duty));
    reply.raw.insert(reply.raw.end(), rest.begin(), rest.end());
  } else {
    ASSIGN_OR_RETURN(state_, states_.Load(UnsentBytes(session_.plan(), data.model())));
    duty.set_state_bytes(
        reply.raw.emplace_back(ScriptPartOf(state_, session_.plan(), data.model())).size());
  }
  session_.Enter(task.has_train() ? "training" : "evaluating");
  return reply;
}

absl::StatusOr<std::optional<Host::Reply>> Host::PrepareInMesh(ScriptData& data, Reply reply) {
  touched_weights_ = on_duty_ = true;
  const v1::Task& task = session_.task();
  if (task.has_replicate()) {
    RETURN_IF_ERROR(CheckShareOfSteps(session_.plan(), session_.assignment().data(),
                                      data.summary().train_samples(), Floor(session_)));
    RETURN_IF_ERROR(mesh_->Replicate(data, /*schedule_has_end=*/counted_.has_value()));
    return std::nullopt;
  }
  RETURN_IF_ERROR(mesh_->LoadLastRound(data, /*whole=*/false));
  reply.answer.mutable_duty()->set_step(task.finish().round() * session_.plan().work.steps);
  return reply;
}

Host::Reply Host::NextBatches(uint64_t samples) {
  if (!on_duty_ || !session_.busy() || !data_) return Outcome(absl::AbortedError(""));
  if (round_) {
    if (const absl::Status enough = data_->CheckShard(samples); !enough.ok())
      return Outcome(enough);
  }
  const v1::SampleRange& range = session_.task().evaluate().range();
  absl::StatusOr<internal::Batches> batches =
      round_ ? round_->NextBatches(samples) : data_->TestBatches(range.begin(), range.end());
  Reply reply = Outcome(batches.status());
  if (batches.ok()) *reply.answer.mutable_batches() = *std::move(batches);
  return reply;
}

absl::StatusOr<Host::Reply> Host::TakeWork(const internal::Work& work, bool commit) {
  if (!on_duty_ || !data_ || std::max(work.state_bytes(), work.portable_bytes()) > kMaxStateBytes)
    return absl::InternalError("the script has sent work that fits no task.");
  const v1::Task& task = session_.task();
  if (task.has_initialize()) return TakeFirstWeights(*data_);
  received_.Shape(round_ ? data_->model() : Layout());
  for (std::string& values : received_.values) RETURN_IF_ERROR(link_->Read(values));
  state_.resize(work.state_bytes());
  RETURN_IF_ERROR(link_->Read(state_));
  std::string portable(work.portable_bytes(), '\0');
  RETURN_IF_ERROR(link_->Read(portable));
  if (!session_.busy()) return Outcome(absl::AbortedError(""));
  if (!commit) {
    if (round_) round_->SaveSnapshot(work, received_, state_);
    return Reply();
  }
  on_duty_ = false;
  if (round_)
    return Outcome(
        round_->Commit(work, Floor(session_), global_, received_, std::move(state_), portable));
  if (task.has_finish()) return Outcome(CommitOutputs(session_));
  session_.Enter("sending");
  // A script that evaluates by shard tells the host its number of test samples only now.
  if (task.evaluate().has_shard() && work.result().samples() < Floor(session_)) {
    session_.daemon().Note({"the evaluation is withheld, as it has fewer samples than --min-rows"});
    return Outcome(session_.Commit({}));
  }
  return Outcome(session_.Commit(work.result()));
}

absl::StatusOr<Host::Reply> Host::TakeFirstWeights(const ScriptData& data) {
  received_ = {};
  ASSIGN_OR_RETURN(const Path spool, SpoolOf(session_));
  const TensorSource sent{data.layout(), [&](size_t tensor) -> absl::StatusOr<HostBytes> {
                            HostBytes value = HostBytes::Allocate(data.layout()[tensor].Bytes());
                            RETURN_IF_ERROR(link_->Read(value.bytes));
                            return value;
                          }};
  // A model that is to be sharded may be too large to hold a second time.
  if (!spool.empty()) RETURN_IF_ERROR(WriteTensors(sent.layout, ChunksOf(sent), spool).status());
  ASSIGN_OR_RETURN(TensorSource weights, spool.empty() ? ReadAll(sent) : FromSpool(spool));
  if (!session_.busy()) return Outcome(absl::AbortedError(""));
  on_duty_ = false;
  session_.Enter("sending");
  // A mesh keeps the state of its outer optimiser with its weights.
  weights = Concatenated(std::move(weights), FirstOuterState(session_.plan(), data.model()));
  for (const auto& [name, bytes] : data.attachments()) {
    const HostBytes file = HostBytes::CopyOf(bytes);
    weights =
        Concatenated(std::move(weights),
                     {{{name, DType::kU8, {bytes.size()}, v1::TENSOR_ROLE_FROZEN}},
                      [file](size_t /*tensor*/) -> absl::StatusOr<HostBytes> { return file; }});
  }
  return Outcome(session_.Commit({}, weights.layout, ChunksOf(weights)));
}

void Host::TakeFailure(const internal::Failure& raised) {
  failed_ = true;
  if (mesh_ != nullptr) mesh_->Leave();
  // A failure between tasks is reported against the next task.
  while (!on_duty_ && !session_.busy() && !session_.daemon().hung_up()) session_.Begin(kIdlePoll);
  const Told told = TellException(raised, session_.job(), KeepsOutput(session_.job(), config()));
  session_.daemon().Note(told.lines);
  // This failure may end the job and close its log, so the output is sent first.
  session_.daemon().FlushOutput();
  if (session_.busy()) session_.Fail(told.failure, /*fatal=*/false);
}

}  // namespace regatta
