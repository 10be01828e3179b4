#include "coordinator/core/masked_group.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "common/privacy/changes.h"

namespace regatta {
namespace {

// Null unless the process that had this outcome is still in its slot.
Member* MemberOf(const Outcome& outcome, Roster& roster) {
  const auto found = roster.members().find(outcome.shard);
  const bool there = found != roster.members().end() && found->second.ready() &&
                     found->second.incarnation == outcome.incarnation;
  return there ? &found->second : nullptr;
}

}  // namespace

MaskedGroup::MaskedGroup(const Plan& plan, std::string job_id, v1::Task work,
                         std::vector<uint32_t> order)
    : plan_(plan),
      name_(std::move(job_id) + "/" + NameOfSum(work)),
      work_(std::move(work)),
      deadline_(FromProto(plan.job().timeouts().round())),
      weights_first_(work_.has_train() && SumsWeightsFirst(plan.job())),
      budget_stored_(!plan.job().privacy().has_differential()) {
  const size_t quota = work_.has_train() ? plan.shards_per_round : order.size();
  rules_ = {.order = std::move(order),
            .threshold = plan.job().privacy().secure_aggregation().threshold(),
            .needed = std::min<size_t>(quota, plan.job().workers().min()),
            .quota = quota};
}

bool MaskedGroup::sends_changes() const {
  return sum_ && sum_->stage() == MaskedSum::Stage::kSend && work_.has_train() && !weights_first_;
}

const MaskedSum* MaskedGroup::opened() const {
  return sum_ && sum_->stage() == MaskedSum::Stage::kOpen ? &*sum_ : nullptr;
}

std::map<uint32_t, Slots> MaskedGroup::Offers() const {
  std::map<uint32_t, Slots> offers;
  for (const auto& [slot, site] : sites_) {
    const v1::SumAnswer& answer = site.outcome.result.sum();
    if (answer.has_keys()) offers[slot] = {answer.bound_to().begin(), answer.bound_to().end()};
  }
  return offers;
}

void MaskedGroup::Deal(Roster& roster, const Assign& assign, absl::Time now) {
  if (!sum_) DealWork(roster, assign, now);
  while (sum_ && !stuck_ && !Whole() && !awaits_budget()) {
    if (!dealt_) DealStep(roster, assign, now);
    if (!holders_.empty() && (now - dealt_.value_or(now) < deadline_ || NeedsHolders())) return;
    TakeBackTasks(roster);
    CloseStep();
  }
}

bool MaskedGroup::AskForWork(Roster& roster, const Assign& assign) {
  bool pending = false;
  for (size_t asked = 0; const uint32_t slot : rules_.order) {
    const auto found = roster.members().find(slot);
    if (found == roster.members().end() || (asked++ >= rules_.quota && !asks_all_)) continue;
    Member& member = found->second;
    if (sites_.contains(slot) || member.draining) continue;
    pending = true;
    if (!member.available()) continue;
    v1::Task task = work_;
    if (task.has_train()) {
      task.mutable_train()->set_shard(slot);
      absl::StrAppend(task.mutable_train()->mutable_resume_key(), "/", slot);
    }
    if (task.evaluate().has_shard()) task.mutable_evaluate()->set_shard(slot);
    holders_.insert(slot);
    assign(member, task);
  }
  return pending || !holders_.empty();
}

void MaskedGroup::DealWork(Roster& roster, const Assign& assign, absl::Time now) {
  // A site's values and secrets end with its process.
  std::erase_if(
      sites_, [&](const auto& entry) { return MemberOf(entry.second.outcome, roster) == nullptr; });
  const bool pending = AskForWork(roster, assign);
  dealt_ = dealt_.value_or(now);
  if (pending && now - *dealt_ < deadline_) return;
  const std::map<uint32_t, Slots> offers = Offers();
  // A site that has nothing to add has still done its part for `workers.min`.
  CohortRules rules = rules_;
  rules.needed -= std::min(rules.needed, sites_.size() - offers.size());
  const std::optional<Cohort> cohort = ChooseCohort(offers, rules);
  if (!cohort && !std::exchange(asks_all_, true) && AskForWork(roster, assign)) return;
  if (!cohort) {
    hopeless_ = !pending && sites_.size() >= rules_.needed && offers.size() < rules_.threshold &&
                AwaitedSites(offers).empty();
    return;
  }
  TakeBackTasks(roster);
  needed_ = cohort->bound ? cohort->sites.size() : std::max(rules.needed, rules.threshold);
  MaskedSum::Answers chosen;
  for (const uint32_t slot : cohort->sites) chosen[slot] = sites_.at(slot).outcome.result.sum();
  if (work_.has_evaluate())
    GuardCountsOfLabels(chosen,
                        sites_.size() == rules_.order.size() && chosen.size() == offers.size());
  sum_.emplace(name_, chosen, std::vector<double>());
}

// A site's test labels are the same in every round. If the counts of labels were summed with a site
// in one round and without it in another, the difference would reveal that site's counts.
void MaskedGroup::GuardCountsOfLabels(MaskedSum::Answers& chosen, bool everyone) {
  for (auto& [slot, offer] : chosen) {
    for (const auto& [figure, length] : sites_.at(slot).outcome.result.sum().figures()) {
      if (!TellsOfLabels(figure)) continue;
      if (everyone) {
        needed_ = chosen.size();
      } else {
        offer.mutable_figures()->erase(figure);
        withholds_counts_ = true;
      }
    }
  }
}

void MaskedGroup::DealStep(Roster& roster, const Assign& assign, absl::Time now) {
  dealt_ = now;
  for (auto& [slot, site] : sites_) {
    site.answer.reset();
    Member* member = MemberOf(site.outcome, roster);
    if (!sum_ || !sum_->sites().contains(slot) || member == nullptr || !member->available())
      continue;
    v1::Task task;
    task.set_model_digest(work_.model_digest());
    *task.mutable_sum() = sum_->StepFor(slot);
    holders_.insert(slot);
    assign(*member, task);
  }
}

void MaskedGroup::TakeBackTasks(Roster& roster) {
  for (const uint32_t slot : std::exchange(holders_, {})) roster.members().at(slot).task.reset();
  dealt_.reset();
}

size_t MaskedGroup::AnswersNeeded() const {
  const bool last = sum_ && sum_->stage() == MaskedSum::Stage::kReveal && !weights_first_;
  return last ? rules_.threshold : needed_;
}

bool MaskedGroup::NeedsHolders() const {
  const size_t answers = std::ranges::count_if(
      sites_, [](const auto& entry) { return entry.second.answer.has_value(); });
  return answers < AnswersNeeded() && answers + holders_.size() >= AnswersNeeded();
}

void MaskedGroup::CloseStep() {
  MaskedSum::Answers answers;
  for (const auto& [slot, site] : sites_) {
    if (site.answer) answers[slot] = *site.answer;
  }
  if (!sum_) return;
  stuck_ = answers.size() < AnswersNeeded() || !sum_->Advance(answers).ok();
  if (stuck_ || opened() == nullptr || !weights_first_) return;
  weights_first_ = false;
  std::vector<double> weights;
  if (const auto found = sum_->total().find(kWeightsSummand); found != sum_->total().end())
    weights.assign(found->second.begin(), found->second.end());
  sum_.emplace(name_, answers, std::move(weights));
}

int MaskedGroup::Fail(const Member& member) {
  holders_.erase(member.slot);
  return 0;
}

absl::Status MaskedGroup::Complete(const Member& member, Outcome outcome) {
  const v1::SumAnswer& answer = outcome.result.sum();
  if ((outcome.upload != nullptr) != (sends_changes() && !answer.dropped()))
    return absl::InvalidArgumentError("only masked changes may be sent, and only when asked for.");
  const bool weights_revealed =
      sum_ && sum_->stage() == MaskedSum::Stage::kReveal && weights_first_;
  if (answer.has_keys() || (weights_revealed && !answer.dropped()))
    RETURN_IF_ERROR(MaskedSum::CheckOffer(answer));
  if (!sum_) {
    outcome.shard = member.slot;
    sites_[member.slot].outcome = std::move(outcome);
  } else if (!answer.dropped()) {
    RETURN_IF_ERROR(sum_->Check(member.slot, answer));
    Site& site = sites_.at(member.slot);
    site.answer = answer;
    if (outcome.upload) {
      site.outcome.upload = outcome.upload;
      site.outcome.result.set_bytes_sent(outcome.result.bytes_sent());
    }
  }
  holders_.erase(member.slot);
  return absl::OkStatus();
}

std::vector<Outcome> MaskedGroup::Outcomes() const {
  std::vector<Outcome> outcomes;
  for (const auto& [slot, site] : sites_) {
    if (!sum_ || sum_->sites().contains(slot) || !site.outcome.result.sum().has_keys())
      outcomes.push_back(site.outcome);
  }
  return outcomes;
}

std::vector<uint32_t> MaskedGroup::Omitted() const {
  std::vector<uint32_t> omitted = rules_.order;
  omitted.resize(rules_.quota);
  for (const Outcome& outcome : Outcomes()) std::erase(omitted, outcome.shard);
  std::ranges::sort(omitted);
  return omitted;
}

std::string MaskedGroup::WaitingFor(const Roster& roster) const {
  std::vector<std::string> names;
  for (const uint32_t slot : sum_ ? Slots() : AwaitedSites(Offers())) {
    const bool owned = plan_.has_owners && slot < roster.owners().size();
    names.push_back(owned ? "worker " + roster.owners()[slot] : absl::StrCat("slot ", slot));
  }
  if (names.empty()) return "";
  return absl::StrCat(absl::StrJoin(names, ", "), ". The sites have helped to open the sum of ",
                      NameOfSum(work_), " before, and will do so again only for the same sites, ",
                      "since the difference of two sums would give an update away");
}

}  // namespace regatta
