#include "worker/native/personalized/client.h"

#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/adapters.h"
#include "common/job/deal.h"
#include "common/results/model_files.h"
#include "common/results/private_files.h"
#include "worker/native/training/attach.h"
#include "worker/native/training/state.h"

namespace regatta {
namespace {

State Select(const v1::JobSpec& spec, State state, Sharing sharing) {
  std::erase_if(state, [&](const NamedTensor& tensor) {
    return (tensor.role == v1::TENSOR_ROLE_FROZEN ? Sharing::kFrozen
                                                  : SharingOf(spec, tensor.name)) != sharing;
  });
  return state;
}

// What passes between a client and the coordinator.
State Travelling(const v1::JobSpec& spec, const State& model) {
  State state = Select(spec, model, Sharing::kShared);
  if (!spec.strategy().personalized().export_private()) return state;
  for (NamedTensor& tensor : Select(spec, model, Sharing::kPrivate)) {
    state.emplace_back(std::move(tensor)).role = v1::TENSOR_ROLE_PRIVATE;
  }
  return state;
}

State OfClient(uint32_t client, State state) {
  for (NamedTensor& tensor : state) {
    TensorInfo names{.name = tensor.name, .shape = {}, .aliases = tensor.aliases};
    AddClientPrefix(client, names);
    tensor.name = names.name;
    tensor.aliases = names.aliases;
  }
  return state;
}

// One client's tensors of a snapshot, under their own names.
Bundle PartOf(const Bundle& snapshot, uint32_t client) {
  Layout layout;
  std::vector<size_t> places;
  for (size_t i = 0; i < snapshot.layout.size(); ++i) {
    if (TensorInfo tensor = snapshot.layout[i]; StripClientPrefix(client, tensor)) {
      layout.push_back(std::move(tensor));
      places.push_back(i);
    }
  }
  return {layout, [&snapshot, places](size_t tensor) { return snapshot.read(places[tensor]); }};
}

std::vector<Adapter> ShrinkingAdapters(const State& model) {
  std::vector<Adapter> adapters;
  for (const NamedTensor& rank : model) {
    std::string_view layer = rank.name;
    if (!absl::ConsumeSuffix(&layer, kActiveRank)) continue;
    const auto factor = [&](std::string_view suffix) {
      return std::ranges::find(model, absl::StrCat(layer, suffix), &NamedTensor::name)->value;
    };
    adapters.push_back({factor(kFactorA), factor(kFactorB), rank.value});
  }
  return adapters;
}

const Samples& RouterSamples(const Workload& workload) {
  const bool on_train = workload.spec.model().lora().router().alternating().data() == "train";
  return on_train ? workload.data.train : workload.data.validation;
}

}  // namespace

Client::Client(const Workload& workload, Learner& learner, uint32_t index, Path folder)
    : workload_(workload),
      spec_(workload.spec),
      learner_(learner),
      index_(index),
      folder_(std::move(folder)),
      private_(Select(spec_, learner.model_state(), Sharing::kPrivate)),
      private_at_start_(CopyToHost(private_)),
      // A shard number that no client has, so that these batches are not the adapters'.
      router_samples_(Plan(spec_), RouterSamples(workload), spec_.workers().count() + index),
      shrinking_(ShrinkingAdapters(learner.model_state())) {}

absl::StatusOr<State> Client::StartOfAll(const v1::DataSummary& data) const {
  const v1::Lora& lora = spec_.model().lora();
  State all;
  State frozen;
  for (uint32_t client = 0; client < spec_.workers().count(); ++client) {
    State model = learner_.model_state();
    if (RankOf(lora, client) != RankOf(lora, index_) ||
        ExpertsOf(lora, client) != ExpertsOf(lora, index_)) {
      ASSIGN_OR_RETURN(const auto other,
                       MakeModel({spec_, data, at::kCPU, workload_.files(), client}));
      model = other->state();
    }
    all = Joined(std::move(all), OfClient(client, Travelling(spec_, model)));
    frozen = Joined(std::move(frozen), OfClient(client, Select(spec_, model, Sharing::kFrozen)));
  }
  return Joined(std::move(all), frozen);
}

State Client::PrivateState() const { return Joined(private_, learner_.InnerState()); }

absl::Status Client::LoadPrivate(const v1::Task& task) {
  intact_.clear();
  if (!task.private_states().empty()) {
    const uint32_t name = *task.private_states().rbegin();
    if (std::exchange(held_, std::nullopt) == name) {
      held_ = name;
      return absl::OkStatus();
    }
    absl::StatusOr<TensorReader> file = folder_.Open(name);
    absl::Status loaded =
        file.ok() ? LoadState(BundleOf(*std::move(file)), PrivateState()) : file.status();
    if (loaded.ok()) held_ = name;
    if (!absl::IsDataLoss(loaded)) return loaded;
    if (!private_.empty()) {
      std::ranges::copy_if(task.private_states(), std::back_inserter(intact_), [&](uint32_t other) {
        return other != name && folder_.IsIntact(other);
      });
      return absl::FailedPreconditionError(absl::StrCat(
          "its private tensors are lost: ", loaded.message(),
          intact_.empty() ? ". Start it with the --state-dir that it had, and resume the job."
                          : ""));
    }
    if (task.has_train()) std::cerr << "its optimiser starts afresh: " << loaded.message() << '\n';
  }
  held_.reset();
  CopyValues(private_at_start_, private_);
  learner_.ResetInnerState();
  return absl::OkStatus();
}

absl::Status Client::Load(const v1::Task& task, const State& fetched) {
  RETURN_IF_ERROR(LoadPrivate(task));
  if (task.has_train()) folder_.KeepOnly(task.private_states(), task.train().from_round());
  return Prefixed("the job's model does not fit this worker's",
                  LoadState(BundleOf(fetched), Travelling(spec_, learner_.model_state())));
}

void Client::StepRoutersIfDue() {
  const v1::Router& router = spec_.model().lora().router();
  const uint64_t size = std::min<uint64_t>(spec_.batch_size(), router_samples_.samples.size());
  if (!router.has_alternating() || size == 0) return;
  const auto steps = static_cast<uint64_t>(learner_.optimizer().steps());
  const v1::Router::Alternating& turns = router.alternating();
  if (steps % turns.every() != 0) return;
  const uint64_t end = steps / turns.every() * turns.steps();
  for (uint64_t step = end - turns.steps(); step < end; ++step) {
    const std::vector<uint32_t> indices =
        router_samples_.stream.Slice(step * size, (step + 1) * size);
    learner_.StepRouters({router_samples_.samples, indices, router_samples_.stream.SeedAt(step)});
  }
}

decltype(TrainingWork::step) Client::BeginRound() {
  held_.reset();
  const c10::NoGradGuard no_grad;
  tails_.clear();
  for (const Adapter& adapter : shrinking_)
    tails_.push_back(adapter.Tail(spec_.model().lora().pruning().keep()));
  return [this](const Selection& batch) {
    at::Tensor loss = learner_.Step(batch);
    // The optimiser's moments would move the pruned components away from zero again.
    for (const Adapter& adapter : shrinking_) adapter.Mask();
    StepRoutersIfDue();
    return loss;
  };
}

absl::Status Client::AddPredictions(const LoopControl& control, v1::TaskResult& result) const {
  const Samples& reference = workload_.reference;
  const auto predict = [&](const Selection& batch) {
    const at::Tensor all = learner_.Predict(batch).softmax(1);
    const at::Tensor labels =
        std::get<0>(std::get<1>(all.topk(std::min<int64_t>(kPredictedLabels, all.size(1)))).sort());
    const at::Tensor kept = all.gather(1, labels);
    for (int64_t i = 0; i < all.size(0); ++i) {
      v1::Prediction& prediction = *result.add_predictions();
      const int64_t* first = labels[i].data_ptr<int64_t>();
      prediction.mutable_labels()->Assign(first, first + labels.size(1));
      const std::span<float> values = FloatsOf(kept[i]);
      prediction.mutable_probabilities()->Assign(values.begin(), values.end());
    }
    return Learner::Score();
  };
  return Evaluate(learner_, {reference, MakeRange(0, reference.size()), predict}, control).status();
}

absl::StatusOr<State> Client::FinishRound(uint64_t round, const LoopControl& control,
                                          v1::TaskResult& result) {
  const c10::NoGradGuard no_grad;
  const double keep = spec_.model().lora().pruning().keep();
  for (size_t i = 0; const Adapter& adapter : shrinking_) {
    adapter.active_rank.copy_(at::where(adapter.Tail(keep).lt(tails_[i++]),
                                        adapter.PrunedRank(keep), adapter.active_rank));
    adapter.Mask();
  }
  // The coordinator never sees the private tensors, so they are checked here.
  if (!std::ranges::all_of(private_, IsFinite, &NamedTensor::value)) {
    return absl::InvalidArgumentError(
        "its private tensors hold NaN or infinity. A lower learning rate may help.");
  }
  RETURN_IF_ERROR(AddPredictions(control, result));
  const Bundle own = BundleOf(PrivateState());
  ASSIGN_OR_RETURN(const uint32_t name, folder_.Save(own.layout, SourceOf(own), round));
  held_ = name;
  result.set_private_state(name);
  result.set_shard_samples(workload_.data.train.size());
  return Travelling(spec_, learner_.model_state());
}

absl::StatusOr<v1::TaskResult> Client::Score(const v1::Task& task, const Bundle& snapshot,
                                             const LoopControl& control) {
  RETURN_IF_ERROR(LoadPrivate(task));
  const Samples& all = workload_.data.validation;
  const uint64_t batches = spec_.strategy().personalized().trust().validation().batches();
  const uint64_t rows = std::max(batches * spec_.batch_size(), workload_.least_scored_rows);
  const uint64_t begin = task.score().round() * all.size();
  SampleSource source(Plan(spec_), all, index_);
  const Samples samples =
      Subset(all, source.stream.Slice(begin, begin + std::min<uint64_t>(all.size(), rows)));
  v1::TaskResult result;
  if (samples.size() == 0 || workload_.withholds_scores) return result;
  LoopControl overall = control;
  overall.on_batch = [&](double progress, absl::Duration rest) {
    return control.on_batch((result.losses_size() + progress) / task.score().clients_size(), rest);
  };
  const State shared = Select(spec_, learner_.model_state(), Sharing::kShared);
  for (const uint32_t client : task.score().clients()) {
    RETURN_IF_ERROR(Prefixed(ClientName(client), LoadState(PartOf(snapshot, client), shared)));
    ASSIGN_OR_RETURN(const v1::TaskResult sums,
                     Evaluate(learner_, {samples, MakeRange(0, samples.size())}, overall));
    result.add_losses(sums.loss_sum() / static_cast<double>(sums.samples()));
  }
  return result;
}

absl::Status Client::WriteOwnModel(const v1::Task& task) const {
  if (!KeepsTensorsBack(spec_, index_)) return absl::OkStatus();
  ASSIGN_OR_RETURN(Path path, folder_.NewScratch());
  const ScratchPath staging(std::move(path));
  RETURN_IF_ERROR(MakeFolders(staging.path()));
  RETURN_IF_ERROR(WriteState(learner_.model_state(), staging.path() / kModelFile).status());
  ASSIGN_OR_RETURN(const Attachments attachments, AttachmentsOf(workload_));
  RETURN_IF_ERROR(
      AddModelForms({spec_, spec_.model(), index_, /*whole=*/true, workload_.summary, attachments},
                    staging.path()));
  return ReplaceOwnModel(
      staging.path(), folder_.path(), held_.value_or(0),
      task.has_best_private_state() ? std::optional(task.best_private_state()) : std::nullopt);
}

}  // namespace regatta
