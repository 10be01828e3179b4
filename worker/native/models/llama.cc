#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/pow.h>

#include <numbers>

#include "absl/strings/str_cat.h"
#include "worker/native/models/language_model.h"

namespace regatta {
namespace {

// The rotary frequency of each pair of a head's values, in radians per position.
at::Tensor Frequencies(const v1::Model::Llama& config) {
  const at::Tensor exponents =
      at::arange(0, config.head_dim(), 2, at::kFloat).div(static_cast<double>(config.head_dim()));
  at::Tensor plain = at::pow(config.rope_theta(), exponents).reciprocal();
  if (!config.has_rope_scaling()) return plain;
  // Slow waves are stretched by the factor, fast ones not at all, and those between in part.
  const v1::Model::Llama::RopeScaling& scaling = config.rope_scaling();
  const at::Tensor turns =
      plain.mul(scaling.original_max_position_embeddings() / (2 * std::numbers::pi));
  const at::Tensor kept = turns.sub(scaling.low_freq_factor())
                              .div(scaling.high_freq_factor() - scaling.low_freq_factor())
                              .clamp(0, 1);
  return plain.div(scaling.factor()).lerp(plain, kept);
}

// Each token's angles, as [tokens, head_dim / 2].
struct Angles {
  at::Tensor cos;
  at::Tensor sin;
};

Angles AnglesOf(const at::Tensor& frequencies, int64_t tokens) {
  const at::Tensor angles = at::arange(tokens, frequencies.options()).unsqueeze(1).mul(frequencies);
  return {angles.cos(), angles.sin()};
}

// transformers' LlamaForCausalLM.
class Llama final : public LanguageModel {
 public:
  explicit Llama(const ModelContext& context)
      : LanguageModel(context),
        config_(context.spec.model().llama()),
        width_(config_.hidden_size()),
        frequencies_(Frequencies(config_).to(context.device)),
        usual_angles_(AnglesOf(frequencies_, context.spec.data().sequence_length())) {
    const bool tied = config_.tie_word_embeddings();
    const int64_t padding = config_.has_pad_token_id() ? int64_t{config_.pad_token_id()} : -1;
    Distribution start = Normal();
    start.zero_row = padding;
    const at::Tensor tokens = AddParameter(
        "model.embed_tokens.weight", {config_.vocab_size(), width_}, start,
        tied ? std::vector<std::string>{"lm_head.weight"} : std::vector<std::string>());
    const size_t table = EndBlock();
    AddStage({.blocks = {table},
              .run = [tokens, padding](const at::Tensor& ids,
                                       Mode) { return at::embedding(tokens, ids, padding); },
              .backward_reads_weights = false});
    for (uint32_t i = 0; i < config_.num_hidden_layers(); ++i)
      AddDecoderLayer(absl::StrCat("model.layers.", i, "."));
    const at::Tensor last = AddScale("model.norm");
    SetHead(tied ? tokens
                 : AddParameter("lm_head.weight", {config_.vocab_size(), width_}, Normal()));
    std::vector<size_t> blocks = {EndBlock()};
    if (tied) blocks.push_back(table);
    AddStage({blocks,
              [this, last](const at::Tensor& x, Mode) { return AddAndNorm(x, {}, last).second; }});
  }

 private:
  Distribution Normal() const { return {Distribution::kNormal, config_.initializer_range()}; }

  at::Tensor AddScale(const std::string& name) {
    return AddParameter(name + ".weight", {width_}, {.scale = 1});
  }

  Linear AddLinear(const std::string& scope, const std::string& name, int64_t in, int64_t out,
                   bool with_bias) {
    const std::string whole = absl::StrCat(scope, ".", name);
    return {name,
            {AddParameter(whole + ".weight", {out, in}, Normal()),
             with_bias ? AddParameter(whole + ".bias", {out}, {}) : at::Tensor()}};
  }

  std::pair<at::Tensor, at::Tensor> AddAndNorm(const at::Tensor& x, const at::Tensor& delta,
                                               const at::Tensor& scale) const {
    return ops().AddAndNorm(x, delta, scale, {}, config_.rms_norm_eps());
  }

  // From [samples * tokens, heads * head_dim] to [samples, heads, tokens, head_dim].
  at::Tensor Heads(const at::Tensor& x, int64_t tokens) const {
    return x.view({x.size(0) / tokens, tokens, -1, config_.head_dim()}).transpose(1, 2);
  }

  at::Tensor Attend(const std::vector<at::Tensor>& projected, int64_t tokens, bool training) const {
    const Angles angles =
        usual_angles_.cos.size(0) == tokens ? usual_angles_ : AnglesOf(frequencies_, tokens);
    const auto rotated = [&](const at::Tensor& x) {
      return ops().Rotate(Heads(x, tokens), angles.cos, angles.sin);
    };
    return ops()
        .Attend(rotated(projected[0]), rotated(projected[1]), Heads(projected[2], tokens),
                training ? config_.attention_dropout() : 0)
        .transpose(1, 2)
        .reshape({projected[0].size(0), -1});
  }

  void AddDecoderLayer(const std::string& name) {
    const std::string attention = name + "self_attn";
    const auto projection = [&](const std::string& layer, int64_t in, int64_t out) {
      return AddAttentionAdapter(attention,
                                 AddLinear(attention, layer, in, out, config_.attention_bias()));
    };
    const int64_t queries = int64_t{config_.num_attention_heads()} * config_.head_dim();
    const int64_t keys = int64_t{config_.num_key_value_heads()} * config_.head_dim();
    const Function query = projection("q_proj", width_, queries);
    const Function key = projection("k_proj", width_, keys);
    const Function value = projection("v_proj", width_, keys);
    const Function output = projection("o_proj", queries, width_);
    const std::string mlp = name + "mlp";
    const int64_t inner = config_.intermediate_size();
    const Function feed_forward = AddExperts(
        mlp, {{AddLinear(mlp, "gate_proj", width_, inner, config_.mlp_bias()),
               AddLinear(mlp, "up_proj", width_, inner, config_.mlp_bias())},
              [this](const std::vector<at::Tensor>& up) { return ops().SwiGlu(up[0], up[1]); },
              AddLinear(mlp, "down_proj", inner, width_, config_.mlp_bias())});
    const at::Tensor first_norm = AddScale(name + "input_layernorm");
    const at::Tensor second_norm = AddScale(name + "post_attention_layernorm");
    AddStage({{EndBlock()}, [=, this](const at::Tensor& input, Mode mode) {
                auto [x, h] = AddAndNorm(input.flatten(0, 1), {}, first_norm);
                const at::Tensor heads = Attend({query(h, mode), key(h, mode), value(h, mode)},
                                                input.size(1), mode != Mode::kEvaluate);
                std::tie(x, h) = AddAndNorm(x, output(heads, mode), second_norm);
                return ops().AddResidual(x, feed_forward(h, mode)).view(input.sizes());
              }});
  }

  v1::Model::Llama config_;
  int64_t width_;
  at::Tensor frequencies_;
  // The angles for the job's sequence length, computed once.
  Angles usual_angles_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> MakeLlama(const ModelContext& context) {
  return std::make_unique<Llama>(context);
}

}  // namespace regatta
