#include "common/job/adapters.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace regatta {
namespace {

uint32_t ForClient(const google::protobuf::RepeatedField<uint32_t>& values, uint32_t client) {
  return values.empty() ? 0 : values[values.size() == 1 ? 0 : static_cast<int>(client)];
}

}  // namespace

uint32_t RankOf(const v1::Lora& lora, uint32_t client) { return ForClient(lora.ranks(), client); }
uint32_t ExpertsOf(const v1::Lora& lora, uint32_t client) {
  return ForClient(lora.experts(), client);
}

double ScaleOf(const v1::Lora& lora, uint32_t client) {
  const double rank = RankOf(lora, client);
  return lora.alpha() / (lora.scaling() == "rank" ? rank : std::sqrt(rank));
}

std::optional<uint32_t> ExpertOf(std::string_view tensor) {
  const size_t start = tensor.find(kExpertsPart);
  if (start == std::string_view::npos) return std::nullopt;
  tensor.remove_prefix(start + kExpertsPart.size());
  uint32_t expert = 0;
  if (!absl::SimpleAtoi(tensor.substr(0, tensor.find('.')), &expert)) return std::nullopt;
  return expert;
}

bool IsRouter(std::string_view tensor) { return absl::StrContains(tensor, kRouterPart); }

Sharing SharingOf(const v1::JobSpec& job, std::string_view tensor) {
  const std::string& share = job.strategy().personalized().share();
  if (IsRouter(tensor)) return share.starts_with("expert") ? Sharing::kPrivate : Sharing::kShared;
  const std::optional<uint32_t> expert = ExpertOf(tensor);
  if (!expert) return Sharing::kShared;
  if (share == "ffalora" && tensor.ends_with(kFactorA)) return Sharing::kFrozen;
  const bool own = (share == "fedsalora" && tensor.ends_with(kFactorB)) ||
                   (share == "expert_0" && *expert > 0) || (share == "expert_01" && *expert > 1);
  return own ? Sharing::kPrivate : Sharing::kShared;
}

bool HasPrivateTensors(const v1::JobSpec& job, uint32_t client) {
  const v1::Lora& lora = job.model().lora();
  const uint32_t experts = ExpertsOf(lora, client);
  if (experts == 0) return false;
  const bool routed = experts > 1 && !lora.router().has_none();
  return (routed && SharingOf(job, kRouterPart) == Sharing::kPrivate) ||
         SharingOf(job, absl::StrCat(kExpertsPart, experts - 1, kFactorB)) == Sharing::kPrivate;
}

bool KeepsTensorsBack(const v1::JobSpec& job, uint32_t client) {
  return HasPrivateTensors(job, client) && !job.strategy().personalized().export_private();
}

std::string WhyNotPeft(const v1::JobSpec& job, uint32_t client) {
  const uint32_t experts = ExpertsOf(job.model().lora(), client);
  if (experts == 1) return "";
  return absl::StrCat(experts,
                      " experts are mixed after their activation, so they cannot be exported in "
                      "PEFT's format or merged into the model");
}

std::string ClientName(uint32_t client) { return absl::StrCat("client_", client); }

void AddClientPrefix(uint32_t client, TensorInfo& tensor) {
  const std::string prefix = ClientName(client) + "/";
  tensor.name.insert(0, prefix);
  for (std::string& alias : tensor.aliases) alias.insert(0, prefix);
}

bool StripClientPrefix(uint32_t client, TensorInfo& tensor) {
  const std::string prefix = ClientName(client) + "/";
  if (!tensor.name.starts_with(prefix)) return false;
  tensor.name.erase(0, prefix.size());
  for (std::string& alias : tensor.aliases) alias = std::string(absl::StripPrefix(alias, prefix));
  return true;
}

}  // namespace regatta
