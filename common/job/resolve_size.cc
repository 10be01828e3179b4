// The part of ResolveJob that refuses models past the limits of a tensor stream.

#include "absl/strings/str_cat.h"
#include "common/job/adapters.h"
#include "common/job/resolve_parts.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

// With three tensors of optimiser state for each, a checkpoint stays within 1 TiB.
constexpr double kMaxParameters = 6e10;
// A round of `personalized` has no optimiser state.
constexpr double kMaxParametersOfAllClients = 0x1p40 / sizeof(float);

// The least size that a model has. Its data, or a pretrained checkpoint, may add to it.
struct ModelSize {
  double parameters = 0;
  double tensors = 0;
};

ModelSize SizeOfModel(const v1::Model& model) {
  if (model.has_gpt2()) {
    const v1::Model::Gpt2& gpt2 = model.gpt2();
    const double width = gpt2.n_embd();
    const double layers = gpt2.n_layer();
    const double embeddings = 1.0 * gpt2.vocab_size() + gpt2.n_positions();
    return {width * (embeddings + layers * (4 * width + 2.0 * gpt2.n_inner())), 4 + 12 * layers};
  }
  if (model.has_llama()) {
    const v1::Model::Llama& llama = model.llama();
    const double layers = llama.num_hidden_layers();
    const double block =
        4.0 * llama.num_attention_heads() * llama.head_dim() + 3.0 * llama.intermediate_size();
    const double biases = (llama.attention_bias() ? 4 : 0) + (llama.mlp_bias() ? 3 : 0);
    return {llama.hidden_size() * (2.0 * llama.vocab_size() + layers * block),
            (llama.tie_word_embeddings() ? 2 : 3) + (9 + biases) * layers};
  }
  ModelSize size;
  double inputs = 1;
  for (const double outputs : model.mlp().hidden()) {
    size.parameters += (inputs + 1) * outputs;
    size.tensors += 2;
    inputs = outputs;
  }
  return {size.parameters + inputs, size.tensors + 2};
}

}  // namespace

void CheckModelSize(const Section& root, const v1::JobSpec& job, const Plan& plan) {
  const ModelSize size = SizeOfModel(job.model());
  root.Enter("model").Require(
      size.parameters <= kMaxParameters, KindOf(job.model()),
      "would have over 60 billion parameters. Make it narrower or shallower.");
  if (!plan.personalized() || job.model().has_lora()) return;
  const double clients = job.workers().count();
  root.Enter("workers").Require(
      clients * size.tensors <= kMaxTensors, "count",
      absl::StrCat("a round holds every client's model, and so would have ", clients * size.tensors,
                   " tensors, past the limit of ", kMaxTensors, ". Use fewer clients or layers."));
  root.Enter("workers").Require(clients * size.parameters <= kMaxParametersOfAllClients, "count",
                                "a round holds every client's model, and so would have over 1 TiB. "
                                "Use fewer clients, or a smaller model.");
}

}  // namespace regatta
