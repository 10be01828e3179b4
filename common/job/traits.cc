#include "common/job/traits.h"

#include <algorithm>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/sha256.h"
#include "common/base/text.h"
#include "common/job/plan.h"
#include "common/numeric/codec.h"
#include "google/protobuf/descriptor.h"

namespace regatta {
namespace {

// A mesh whose members claim their places with the job's key.
constexpr const char* kMeshCapability = "transport:keyed_mesh";
// A worker that did not know `privacy` would send its update in the clear.
constexpr const char* kPrivacyCapability = "privacy";

}  // namespace

std::string DescribeEntry(const v1::LogEntry& entry) {
  if (entry.kind() == kOutputKind) return absl::StrCat(entry.worker(), " | ", entry.text());
  return absl::StrCat(entry.worker(), entry.worker().empty() ? "" : " ", entry.kind(), ": ",
                      entry.text(), entry.actor().empty() ? "" : " (by " + entry.actor() + ")");
}

absl::Status CheckNamesWhole(std::string_view text, const v1::JobStatus& job) {
  if (text == job.name() || text.size() > job.id().rfind('-')) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("no job has the name ", Quoted(text),
                                                 ". If you mean ", job.id(), ", give that id."));
}

std::string StateName(v1::JobState state) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::JobState_Name(state), "JOB_STATE_"));
}

bool Validates(const v1::JobSpec& job) {
  const v1::Router::Alternating& turns = job.model().lora().router().alternating();
  return job.strategy().personalized().trust().has_validation() ||
         (turns.data() == "validation" && turns.steps() > 0);
}

uint64_t EvaluationLimit(const v1::JobSpec& job) {
  return job.evaluation().has_max_batches()
             ? uint64_t{job.evaluation().max_batches()} * job.batch_size()
             : std::numeric_limits<uint64_t>::max();
}

std::vector<std::string> DataPathsOf(const v1::JobSpec& job) {
  std::vector<std::string> paths = {job.model().pretrained().path(),
                                    job.strategy().personalized().trust().predictions().path()};
  const auto* kind = v1::Data::descriptor()->FindFieldByName(KindOf(job.data()));
  if (kind != nullptr && kind->message_type() != nullptr) {
    const google::protobuf::Message& source =
        v1::Data::GetReflection()->GetMessage(job.data(), kind);
    for (const char* name : {"path", "test_path"}) {
      if (const auto* field = kind->message_type()->FindFieldByName(name))
        paths.push_back(source.GetReflection()->GetString(source, field));
    }
  }
  std::erase(paths, "");
  return paths;
}

std::string KeyDigest(std::string_view quorum_key) {
  return quorum_key.empty() ? "" : Sha256Hex(quorum_key);
}

std::string_view KindOf(const google::protobuf::Message& choice) {
  const auto* field = choice.GetReflection()->GetOneofFieldDescriptor(
      choice, choice.GetDescriptor()->real_oneof_decl(0));
  return field == nullptr ? "" : field->name();
}

std::vector<std::string> RequiredCapabilities(const Plan& plan) {
  const v1::JobSpec& job = plan.job();
  std::vector<std::string> required = {absl::StrCat("partition:", KindOf(job.data().partition())),
                                       absl::StrCat("strategy:", KindOf(job.strategy()))};
  if (job.model().has_external()) {
    required.push_back("external:" + job.model().external().name());
  } else if (job.model().script().has_name()) {
    required.push_back("script:" + job.model().script().name());
  } else {
    required.push_back(absl::StrCat("model:", KindOf(job.model())));
    if (!IsScript(job)) required.push_back(absl::StrCat("data:", KindOf(job.data())));
  }
  if (job.has_privacy()) required.emplace_back(kPrivacyCapability);
  if (plan.mesh) required.emplace_back(kMeshCapability);
  if (CodecOf(job) != Codec::kNone) required.push_back("compression:" + job.compression());
  return required;
}

std::vector<std::string> KnownCapabilities() {
  std::vector<std::string> known = {kMeshCapability, kPrivacyCapability, "compression:bf16",
                                    "compression:int8"};
  for (const auto* type : {v1::Model::descriptor(), v1::Data::descriptor(),
                           v1::Partition::descriptor(), v1::Strategy::descriptor()}) {
    const auto& kinds = *type->real_oneof_decl(0);
    for (int i = 0; i < kinds.field_count(); ++i) {
      known.push_back(
          absl::StrCat(absl::AsciiStrToLower(type->name()), ":", kinds.field(i)->name()));
    }
  }
  std::erase(known, "model:external");
  return known;
}

}  // namespace regatta
