#include "common/job/traits.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "google/protobuf/descriptor.h"

namespace regatta {

std::string DescribeEntry(const v1::LogEntry& entry) {
  if (entry.kind() == kOutputKind) return absl::StrCat(entry.worker(), " | ", entry.text());
  return absl::StrCat(entry.worker(), entry.worker().empty() ? "" : " ", entry.kind(), ": ",
                      entry.text());
}

std::string StateName(v1::JobState state) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::JobState_Name(state), "JOB_STATE_"));
}

RoundWork WorkPerRound(const v1::JobSpec& job) {
  const v1::Strategy& strategy = job.strategy();
  if (strategy.has_single()) {
    return strategy.single().has_steps() ? RoundWork{.steps = 1} : RoundWork{.epochs = 1};
  }
  return {.epochs = strategy.fedavg().local_epochs(), .steps = strategy.fedavg().local_steps()};
}

uint64_t TotalRounds(const v1::JobSpec& job) {
  const v1::Strategy& strategy = job.strategy();
  if (strategy.has_single()) return std::max(strategy.single().epochs(), strategy.single().steps());
  return strategy.fedavg().rounds();
}

std::string_view KindOf(const google::protobuf::Message& choice) {
  const auto* field = choice.GetReflection()->GetOneofFieldDescriptor(
      choice, choice.GetDescriptor()->real_oneof_decl(0));
  return field == nullptr ? "" : field->name();
}

std::vector<std::string> RequiredCapabilities(const v1::JobSpec& job) {
  return {absl::StrCat("model:", KindOf(job.model())), absl::StrCat("data:", KindOf(job.data())),
          absl::StrCat("partition:", KindOf(job.data().partition())),
          absl::StrCat("strategy:", KindOf(job.strategy()))};
}

std::vector<std::string> KnownCapabilities() {
  std::vector<std::string> known;
  for (const auto* type : {v1::Model::descriptor(), v1::Data::descriptor(),
                           v1::Partition::descriptor(), v1::Strategy::descriptor()}) {
    const auto& kinds = *type->real_oneof_decl(0);
    for (int i = 0; i < kinds.field_count(); ++i) {
      known.push_back(
          absl::StrCat(absl::AsciiStrToLower(type->name()), ":", kinds.field(i)->name()));
    }
  }
  return known;
}

absl::Status CheckAgreement(const v1::JobSpec& job, const v1::DataSummary& agreed,
                            const v1::DataSummary& own) {
  if (!std::ranges::equal(own.shape(), agreed.shape())) {
    return absl::FailedPreconditionError(
        absl::StrFormat("its samples have shape [%s], but the job's have [%s].",
                        absl::StrJoin(own.shape(), ", "), absl::StrJoin(agreed.shape(), ", ")));
  }
  if (own.classes() > agreed.classes()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "its data has %d classes, but the job's model has %d.", own.classes(), agreed.classes()));
  }
  if (!IsLocal(job) &&
      (own.digest() != agreed.digest() || own.train_samples() != agreed.train_samples() ||
       own.test_samples() != agreed.test_samples())) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "its data (%d training samples, digest %08x) differs from the job's (%d, digest %08x). "
        "Give every worker the same files, or use the local partition.",
        own.train_samples(), own.digest(), agreed.train_samples(), agreed.digest()));
  }
  return absl::OkStatus();
}

}  // namespace regatta
