#include "coordinator/service/job_start.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/adapters.h"
#include "common/job/job_change.h"
#include "common/tensor/splice.h"

namespace regatta {
namespace {

// The two jobs' settings must give the same scale, because an adapter's tensors do not record it.
absl::Status CheckSameScale(const v1::JobSpec& source, uint32_t client, const v1::JobSpec& job) {
  const auto refuse = [](std::string_view setting) {
    return absl::InvalidArgumentError(absl::StrCat(
        "that job's adapters have another scale. Give this job the same ", setting, "."));
  };
  if (source.model().has_lora() && job.model().has_lora() &&
      std::abs(ScaleOf(source.model().lora(), client) / ScaleOf(job.model().lora(), 0) - 1) > 1e-6)
    return refuse("ranks, alpha and scaling in model.lora");
  if (!source.model().huggingface().has_lora()) return absl::OkStatus();
  for (const SettingChange& change : ChangesBetween(source, job)) {
    if (change.path.starts_with("model.huggingface.lora.") &&
        (change.path.ends_with("alpha") || change.path.ends_with("use_rslora") ||
         change.path.find("alpha_pattern") != std::string::npos))
      return refuse(change.path);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<JobReference> JobReference::Parse(std::string_view init_from) {
  const std::vector<std::string_view> parts =
      absl::StrSplit(absl::StripPrefix(init_from, kJobPrefix), '/');
  JobReference reference{.job = std::string(parts[0]), .client = {}};
  for (std::string_view part : std::span(parts).subspan(1)) {
    if (uint32_t client = 0;
        absl::ConsumePrefix(&part, "client_") && absl::SimpleAtoi(part, &client)) {
      reference.client = client;
    } else if (part == "best") {
      reference.best = true;
    } else {
      return absl::InvalidArgumentError(Quoted(init_from) +
                                        " is not job:ID, job:ID/best or job:ID/client_N.");
    }
  }
  return reference;
}

std::string JobReference::ToString() const {
  return absl::StrCat(kJobPrefix, job, best ? "/best" : "",
                      client ? "/" + ClientName(*client) : "");
}

absl::Status WriteStart(const JobReference& reference, const v1::JobSpec& source,
                        Store::OpenRound round, const v1::JobSpec& job,
                        const std::optional<Path>& files, const Path& out) {
  const uint32_t client = reference.client.value_or(0);
  if (Plan(source).personalized() != reference.client.has_value() ||
      client >= source.workers().count()) {
    return absl::InvalidArgumentError(
        Plan(source).personalized()
            ? absl::StrCat("that job has a model for each of its ", source.workers().count(),
                           " clients. Name one, as in job:", reference.job, "/client_0.")
            : "that job has one model, and none for each client.");
  }
  if (reference.client && KeepsTensorsBack(source, client)) {
    return absl::InvalidArgumentError(
        "that client's private tensors are only on its worker. Name the model's folder there.");
  }
  RETURN_IF_ERROR(CheckSameScale(source, client, job));
  Splice tensors;
  tensors.Add(std::move(round.reader), [&](TensorInfo& tensor) {
    if (Exported({tensor}).empty() || (reference.client && !StripClientPrefix(client, tensor)))
      return false;
    // As in a file that a user gives.
    tensor.role = v1::TENSOR_ROLE_PARAMETER;
    tensor.aliases.clear();
    return true;
  });
  if (files) {
    ASSIGN_OR_RETURN(TensorReader uploaded, TensorReader::OpenStored(*files));
    tensors.Add(std::move(uploaded), [](const TensorInfo&) { return true; });
  }
  return tensors.Write(out);
}

}  // namespace regatta
