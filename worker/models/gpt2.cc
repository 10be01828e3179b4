#include <ATen/ops/addmm.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "worker/models/dropout.h"
#include "worker/models/model.h"
#include "worker/models/token_head.h"

namespace regatta {
namespace {

// transformers' GPT2LMHeadModel.
class Gpt2 final : public Model {
 public:
  explicit Gpt2(const ModelContext& context)
      : Model(context), config_(context.spec.model().gpt2()), width_(config_.n_embd()) {
    const Distribution normal{Distribution::kNormal, config_.initializer_range()};
    tokens_ = AddParameter("transformer.wte.weight", {config_.vocab_size(), width_}, normal,
                           {"lm_head.weight"});
    const size_t table = EndBlock();
    const at::Tensor positions =
        AddParameter("transformer.wpe.weight", {config_.n_positions(), width_}, normal);
    AddStage({.blocks = {table, EndBlock()},
              .run =
                  [this, positions](const at::Tensor& ids, Mode mode) {
                    const at::Tensor x =
                        at::embedding(tokens_, ids).add_(positions.narrow(0, 0, ids.size(1)));
                    return Dropout(x, config_.embd_pdrop(), mode != Mode::kEvaluate);
                  },
              .backward_reads_weights = false});
    for (uint32_t i = 0; i < config_.n_layer(); ++i) {
      AddTransformerBlock(absl::StrCat("transformer.h.", i, "."));
    }
    const Layer last = AddNorm("transformer.ln_f", width_);
    AddStage(
        {{EndBlock(), table}, [this, last](const at::Tensor& x, Mode) { return Norm(x, last); }});
  }

  at::Tensor Logits(const at::Tensor& output) const override { return at::linear(output, tokens_); }

  Objective Score(const at::Tensor& output, const at::Tensor& labels, std::optional<double> weight,
                  at::ScalarType compute_type) const override {
    return ScoreTokens(output, tokens_, labels, weight, compute_type);
  }

 private:
  // GPT-2 stores a linear layer's weight as [in, out].
  Layer AddProjection(const std::string& name, int64_t in, int64_t out, double deviation) {
    return {AddParameter(name + ".weight", {in, out}, {Distribution::kNormal, deviation}),
            AddParameter(name + ".bias", {out}, {})};
  }

  static at::Tensor Project(const at::Tensor& x, const Layer& layer) {
    return at::addmm(layer.bias, x.flatten(0, 1), layer.weight).view({x.size(0), x.size(1), -1});
  }

  at::Tensor Norm(const at::Tensor& x, const Layer& layer) const {
    return at::layer_norm(x, {width_}, layer.weight, layer.bias, config_.layer_norm_epsilon());
  }

  // `packed` has each token's query, key and value.
  at::Tensor Attend(const at::Tensor& packed, bool training) const {
    const std::vector<at::Tensor> parts =
        packed.view({packed.size(0), packed.size(1), 3, config_.n_head(), -1}).unbind(2);
    return at::scaled_dot_product_attention(parts[0].transpose(1, 2), parts[1].transpose(1, 2),
                                            parts[2].transpose(1, 2), {},
                                            training ? config_.attn_pdrop() : 0, /*is_causal=*/true)
        .transpose(1, 2)
        .flatten(2);
  }

  void AddTransformerBlock(const std::string& name) {
    const double usual = config_.initializer_range();
    // Every block adds to the residual stream twice.
    const double residual = usual / std::sqrt(2.0 * config_.n_layer());
    const Layer first_norm = AddNorm(name + "ln_1", width_);
    const Layer into_heads = AddProjection(name + "attn.c_attn", width_, 3 * width_, usual);
    const Layer from_heads = AddProjection(name + "attn.c_proj", width_, width_, residual);
    const Layer second_norm = AddNorm(name + "ln_2", width_);
    const Layer widen = AddProjection(name + "mlp.c_fc", width_, config_.n_inner(), usual);
    const Layer narrow = AddProjection(name + "mlp.c_proj", config_.n_inner(), width_, residual);
    AddStage({{EndBlock()}, [=, this](const at::Tensor& input, Mode mode) {
                const bool training = mode != Mode::kEvaluate;
                const at::Tensor heads =
                    Attend(Project(Norm(input, first_norm), into_heads), training);
                const at::Tensor x =
                    input.add(Dropout(Project(heads, from_heads), config_.resid_pdrop(), training));
                const at::Tensor inner = at::gelu(Project(Norm(x, second_norm), widen), "tanh");
                return x.add(Dropout(Project(inner, narrow), config_.resid_pdrop(), training));
              }});
  }

  v1::Model::Gpt2 config_;
  int64_t width_;
  at::Tensor tokens_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> MakeGpt2(const ModelContext& context) {
  return std::make_unique<Gpt2>(context);
}

}  // namespace regatta
