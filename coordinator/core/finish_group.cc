#include "coordinator/core/finish_group.h"

#include <algorithm>

#include "common/base/time.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

// How long to wait for a lost site: enough for a worker and its script to start again.
constexpr absl::Duration kLongestWait = absl::Minutes(2);

}  // namespace

FinishGroup::FinishGroup(const v1::JobSpec& spec, const Progress& last) : deadline_(kLongestWait) {
  if (spec.timeouts().has_round())
    deadline_ = std::min(deadline_, FromProto(spec.timeouts().round()));
  if (IsLocal(spec)) sites_.insert(last.trained_shards().begin(), last.trained_shards().end());
  task_.set_model_digest(last.digest());
  task_.mutable_finish()->set_round(last.round());
}

void FinishGroup::Deal(Roster& roster, const Assign& assign, absl::Time /*now*/) {
  awaits_members_ = false;
  for (auto& [slot, member] : roster.members()) {
    const bool main = outcomes_.empty() && !main_slot_ && member.available();
    if (!main && (!member.ready() || finished_.contains(member.incarnation))) continue;
    awaits_members_ = true;
    if (!member.available()) continue;
    if (main) main_slot_ = slot;
    task_.mutable_finish()->set_main(main);
    assign(member, task_);
  }
}

bool FinishGroup::Release(const Member& member) {
  const bool main = main_slot_ == member.slot;
  if (main) main_slot_.reset();
  return main;
}

absl::Status FinishGroup::Complete(const Member& member, Outcome outcome) {
  finished_.insert(member.incarnation);
  sites_.erase(member.slot);
  if (Release(member)) outcomes_.push_back(std::move(outcome));
  return absl::OkStatus();
}

}  // namespace regatta
