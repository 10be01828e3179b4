// The names of adapters' and clients' tensors, and what follows from them. A block BLOCK has:
//
//   BLOCK.ATTENTION.LAYER.lora_A.weight, lora_B.weight     as PEFT names them
//   BLOCK.mlp.experts.E.LAYER.lora_A.weight, lora_B.weight
//   BLOCK.mlp.experts.E.LAYER.active_rank                  under `hetlora`
//   BLOCK.mlp.router.N.weight                              with several routed experts
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "common/tensor/layout.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

inline constexpr std::string_view kFactorA = ".lora_A.weight";
inline constexpr std::string_view kFactorB = ".lora_B.weight";
inline constexpr std::string_view kActiveRank = ".active_rank";
inline constexpr std::string_view kExpertsPart = ".experts.";
inline constexpr std::string_view kRouterPart = ".router.";

// For trust by predictions: how many of a sample's likeliest labels are compared.
inline constexpr int kPredictedLabels = 100;

uint32_t RankOf(const v1::Lora& lora, uint32_t client);
uint32_t ExpertsOf(const v1::Lora& lora, uint32_t client);
// What the product of a client's two LoRA factors is multiplied by.
double ScaleOf(const v1::Lora& lora, uint32_t client);

// The number of the expert that a tensor belongs to. Nothing for the tensors of attention and
// routers.
std::optional<uint32_t> ExpertOf(std::string_view tensor);
bool IsRouter(std::string_view tensor);

enum class Sharing { kShared, kPrivate, kFrozen };
// Outside `personalized`, and without adapters, all that a model trains is shared.
Sharing SharingOf(const v1::JobSpec& job, std::string_view tensor);
bool HasPrivateTensors(const v1::JobSpec& job, uint32_t client);
// Whether the client has private tensors that stay on its worker.
bool KeepsTensorsBack(const v1::JobSpec& job, uint32_t client);

// Why a client's adapters cannot be written in a form that PEFT opens. Empty if they can.
std::string WhyNotPeft(const v1::JobSpec& job, uint32_t client);

// "client_3", which is the folder of its results and, with a slash, starts its tensors' names.
std::string ClientName(uint32_t client);
void AddClientPrefix(uint32_t client, TensorInfo& tensor);
// Returns false, and changes nothing, if the tensor is not that client's.
bool StripClientPrefix(uint32_t client, TensorInfo& tensor);

}  // namespace regatta
