#include "engine/site/private_work.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "common/job/metric_sums.h"
#include "common/job/privacy_budget.h"
#include "common/job/traits.h"
#include "common/job/withheld_data.h"
#include "common/privacy/changes.h"
#include "common/privacy/wide_numbers.h"

namespace regatta {
namespace {

// The coordinator adds noise to a round only once in a generation, however often a site sends it.
// A site that adds its own noise sends another draw each time, so each of its tasks counts.
std::string RoundInLedger(const v1::Assignment& assignment) {
  const v1::Task& task = assignment.task();
  const bool own_noise = assignment.job().privacy().has_secure_aggregation();
  return absl::StrCat(task.ref().generation_id(), "/", task.train().round(), "/",
                      own_noise ? task.ref().number() : 0);
}

// What the coordinator needs in order to run a script, whatever its data.
v1::TaskResult ControlsOf(const v1::TaskResult& result) {
  v1::TaskResult controls;
  controls.set_private_state(result.private_state());
  controls.set_stop(result.stop());
  *controls.mutable_batch_schedulers() = result.batch_schedulers();
  return controls;
}

std::vector<long double> WeightsOf(const v1::TaskResult& result) {
  const auto rows = static_cast<long double>(result.shard_samples() > 0 ? result.shard_samples()
                                                                        : result.samples());
  return {rows * (result.has_weight_per_sample() ? result.weight_per_sample() : 1), rows};
}

// The site's share of the sum. As in a job without privacy, only the rows count if no site's
// samples have any weight.
double ShareOfSum(const v1::JobSpec& job, const std::vector<long double>& own,
                  const google::protobuf::RepeatedField<double>& total) {
  if (!SumsWeightsFirst(job)) return EqualShare(job);
  if (total.size() != 2) return NAN;
  const int which = total[0] > 0 ? 0 : 1;
  return static_cast<double>(own[which]) / total[which];
}

}  // namespace

absl::StatusOr<SiteLedger::Spending> PrivateWork::SpendingAfter(const v1::Assignment& assignment) {
  ASSIGN_OR_RETURN(SiteLedger::Spending spent, ledger_.SpentOn(assignment.job_id()));
  if (spent.last_round == RoundInLedger(assignment)) return spent;
  ++spent.rounds;
  spent.total_cost += CostOfRound(assignment.job().privacy().differential());
  return spent;
}

absl::Status PrivateWork::Charge(const v1::Assignment& assignment, const std::string& round,
                                 v1::TaskResult& result) {
  const v1::Privacy& privacy = assignment.job().privacy();
  if (!privacy.has_differential()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const SiteLedger::Spending spent, ledger_.SpentOn(assignment.job_id()));
  const bool paid = spent.last_round == round;
  result.set_private_rounds(spent.rounds + (paid ? 0 : 1));
  return paid ? absl::OkStatus()
              : ledger_.Spend(assignment.job_id(), round, CostOfRound(privacy.differential()));
}

absl::StatusOr<uint32_t> PrivateWork::Disguise(const std::string& job_id, uint32_t fingerprint) {
  ASSIGN_OR_RETURN(const std::string secret, ledger_.Secret());
  return Crc32(HmacHex(secret, absl::StrCat(job_id, "/", fingerprint))) | 1;
}

absl::StatusOr<PrivateWork::Outgoing> PrivateWork::Conceal(const v1::Assignment& assignment,
                                                           const v1::TaskResult& result,
                                                           std::optional<SiteChanges> changes) {
  const v1::JobSpec& job = assignment.job();
  const v1::Task& task = assignment.task();
  sum_.reset();
  if (changes) return ConcealUpdate(assignment, result, *std::move(changes));
  if (task.has_describe()) return ConcealData(assignment, result.data());
  if (!task.has_evaluate() || !HidesData(job)) return Outgoing{result};
  Outgoing outgoing;
  if (job.privacy().has_differential() || result.samples() == 0) return outgoing;
  RETURN_IF_ERROR(
      Open(assignment, {NameOfSum(task), "", SummandsOfResult(result), {}}, outgoing.result));
  return outgoing;
}

absl::StatusOr<PrivateWork::Outgoing> PrivateWork::ConcealData(const v1::Assignment& assignment,
                                                               const v1::DataSummary& own) {
  const v1::JobSpec& job = assignment.job();
  const bool noisy = job.privacy().has_differential();
  Outgoing outgoing;
  v1::TaskResult& result = outgoing.result;
  if (noisy) {
    ASSIGN_OR_RETURN(const SiteLedger::Spending spent, ledger_.SpentOn(assignment.job_id()));
    result.set_private_rounds(spent.rounds);
  }
  if (!HidesData(job)) {
    *result.mutable_data() = own;
  } else if (assignment.task().describe().summed() && !noisy) {
    RETURN_IF_ERROR(Open(
        assignment, {NameOfSum(assignment.task()), "", SummandsOfData(own, assignment.data()), {}},
        result));
  } else {
    ASSIGN_OR_RETURN(*result.mutable_data(), WithholdStatistics(job, own));
    ASSIGN_OR_RETURN(const uint32_t fingerprint, Disguise(assignment.job_id(), own.fingerprint()));
    result.mutable_data()->set_fingerprint(fingerprint);
  }
  return outgoing;
}

absl::StatusOr<PrivateWork::Outgoing> PrivateWork::ConcealUpdate(const v1::Assignment& assignment,
                                                                 const v1::TaskResult& result,
                                                                 SiteChanges changes) {
  const v1::JobSpec& job = assignment.job();
  const auto loss = result.metrics().find(kLossMetric);
  if (!std::isfinite(result.loss_sum()) ||
      (loss != result.metrics().end() && !std::isfinite(loss->second.sum())))
    return absl::InvalidArgumentError(
        "its loss is NaN or infinite. A lower learning rate may help.");
  Outgoing outgoing{ControlsOf(result)};
  if (!job.privacy().has_secure_aggregation()) {
    RETURN_IF_ERROR(Charge(assignment, RoundInLedger(assignment), outgoing.result));
    outgoing.changes = changes.Quantize(job, EqualShare(job));
    return outgoing;
  }
  Sum sum{NameOfSum(assignment.task()), RoundInLedger(assignment), {}, std::move(changes)};
  if (!job.privacy().has_differential()) {
    if (result.samples() == 0) return outgoing;
    sum.figures = SummandsOfResult(result);
    sum.figures[kShareSummand] = {0};
    sum.of_weights = SumsWeightsFirst(job);
    sum.weights = WeightsOf(result);
    if (std::isnan(sum.weights[0]) || sum.weights[0] < 0 || sum.weights[0] >= kLargestWide)
      return absl::InvalidArgumentError("its weight is negative or too large.");
  }
  RETURN_IF_ERROR(Open(assignment, std::move(sum), outgoing.result));
  return outgoing;
}

absl::Status PrivateWork::Open(const v1::Assignment& assignment, Sum sum, v1::TaskResult& result) {
  ASSIGN_OR_RETURN(const Slots bound, ledger_.BoundTo(assignment.job_id(), sum.name));
  result.mutable_sum()->mutable_bound_to()->Assign(bound.begin(), bound.end());
  Offer(assignment, sum_.emplace(std::move(sum)), *result.mutable_sum());
  return absl::OkStatus();
}

void PrivateWork::Offer(const v1::Assignment& assignment, Sum& sum, v1::SumAnswer& answer) {
  *answer.mutable_keys() =
      sum.secrets
          .emplace(absl::StrCat(assignment.job_id(), "/", sum.name), assignment.slot(),
                   assignment.job().privacy().secure_aggregation().threshold())
          .keys();
  const SummandShape shape =
      ShapeOf(sum.of_weights ? Summands{{kWeightsSummand, sum.weights}} : sum.figures);
  answer.mutable_figures()->insert(shape.begin(), shape.end());
}

absl::StatusOr<PrivateWork::Outgoing> PrivateWork::TakeStep(const v1::Assignment& assignment) {
  const v1::SumStep& step = assignment.task().sum();
  Outgoing outgoing;
  absl::StatusOr<bool> fits = false;
  if (sum_ && sum_->secrets) {
    SiteSecrets& secrets = *sum_->secrets;
    Sum& sum = *sum_;
    if (step.has_share()) fits = Share(assignment, secrets, outgoing);
    if (step.has_send()) fits = Send(assignment, sum, secrets, outgoing);
    if (step.has_reveal()) fits = Reveal(assignment, sum, secrets, outgoing);
  }
  if (fits.value_or(false)) return outgoing;
  sum_.reset();
  RETURN_IF_ERROR(fits.status());
  outgoing = {};
  outgoing.result.mutable_sum()->set_dropped(true);
  return outgoing;
}

bool PrivateWork::Share(const v1::Assignment& assignment, SiteSecrets& secrets,
                        Outgoing& outgoing) {
  const auto& keys = assignment.task().sum().share().keys();
  const absl::StatusOr<SecretShares> sealed = secrets.Share({keys.begin(), keys.end()});
  if (!sealed.ok()) return false;
  outgoing.result.mutable_sum()->mutable_sealed()->insert(sealed->begin(), sealed->end());
  return true;
}

absl::StatusOr<bool> PrivateWork::Send(const v1::Assignment& assignment, Sum& sum,
                                       SiteSecrets& secrets, Outgoing& outgoing) {
  const v1::JobSpec& job = assignment.job();
  const v1::SumStep::Send& step = assignment.task().sum().send();
  const SummandShape shape(step.figures().begin(), step.figures().end());
  const absl::StatusOr<std::vector<Mask>> masks =
      secrets.Send({step.sealed().begin(), step.sealed().end()});
  if (!masks.ok() || PackedBytes(shape) > kMaxSummands * kWideBytes) return false;
  if (sum.changes && !sum.of_weights) {
    const double share = ShareOfSum(job, sum.weights, step.weights());
    if (std::isnan(share) || share < 0 || share > 1 + 1e-9) return false;
    if (sum.figures.contains(kShareSummand)) sum.figures[kShareSummand] = {share};
    RETURN_IF_ERROR(Charge(assignment, sum.round, outgoing.result));
    ChangeMasker(*masks).Apply(outgoing.changes.emplace(sum.changes->Quantize(job, share)));
    sum.changes.reset();
  }
  std::string figures =
      PackSummands(sum.of_weights ? Summands{{kWeightsSummand, sum.weights}} : sum.figures, shape);
  MaskFigures(*masks, figures);
  outgoing.result.mutable_sum()->set_masked_figures(std::move(figures));
  return true;
}

absl::StatusOr<bool> PrivateWork::Reveal(const v1::Assignment& assignment, Sum& sum,
                                         SiteSecrets& secrets, Outgoing& outgoing) {
  const auto& listed = assignment.task().sum().reveal().survivors();
  const Slots survivors(listed.begin(), listed.end());
  const absl::StatusOr<SecretShares> revealed = secrets.Reveal(survivors);
  if (!revealed.ok()) return false;
  v1::SumAnswer& answer = *outgoing.result.mutable_sum();
  if (sum.of_weights) {
    // Weights are the same in every round, so binding one round's would protect nothing.
    sum.of_weights = false;
    Offer(assignment, sum, answer);
  } else {
    // Two sums of one round over different sites would differ by the odd site's values.
    ASSIGN_OR_RETURN(const Slots bound, ledger_.Bind(assignment.job_id(), sum.name, survivors));
    if (bound != survivors) return false;
  }
  answer.mutable_revealed()->insert(revealed->begin(), revealed->end());
  return true;
}

}  // namespace regatta
