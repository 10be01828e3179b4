#include <ATen/ops/embedding.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "worker/native/models/dropout.h"
#include "worker/native/models/language_model.h"

namespace regatta {
namespace {

// transformers' GPT2LMHeadModel.
class Gpt2 final : public LanguageModel {
 public:
  explicit Gpt2(const ModelContext& context)
      : LanguageModel(context), config_(context.spec.model().gpt2()), width_(config_.n_embd()) {
    const Distribution normal{Distribution::kNormal, config_.initializer_range()};
    const at::Tensor tokens = AddParameter("transformer.wte.weight", {config_.vocab_size(), width_},
                                           normal, {"lm_head.weight"});
    const size_t table = EndBlock();
    SetHead(tokens);
    const at::Tensor positions =
        AddParameter("transformer.wpe.weight", {config_.n_positions(), width_}, normal);
    AddStage({.blocks = {table, EndBlock()},
              .run =
                  [this, tokens, positions](const at::Tensor& ids, Mode mode) {
                    const at::Tensor x =
                        at::embedding(tokens, ids).add_(positions.narrow(0, 0, ids.size(1)));
                    return Dropout(x, config_.embd_pdrop(), mode != Mode::kEvaluate);
                  },
              .backward_reads_weights = false});
    for (uint32_t i = 0; i < config_.n_layer(); ++i) {
      AddTransformerBlock(absl::StrCat("transformer.h.", i, "."));
    }
    const Layer last = AddNorm("transformer.ln_f", width_);
    AddStage({{EndBlock(), table},
              [this, last](const at::Tensor& x, Mode) { return AddAndNorm(x, {}, last).second; }});
  }

 private:
  Linear AddLinear(const std::string& scope, const std::string& name, int64_t in, int64_t out,
                   double deviation) {
    const std::string whole = absl::StrCat(scope, ".", name);
    return {name,
            {AddParameter(whole + ".weight", {in, out}, {Distribution::kNormal, deviation}),
             AddParameter(whole + ".bias", {out}, {})},
            /*transposed=*/true};
  }

  std::pair<at::Tensor, at::Tensor> AddAndNorm(const at::Tensor& x, const at::Tensor& delta,
                                               const Layer& norm) const {
    return ops().AddAndNorm(x, delta, norm.weight, norm.bias, config_.layer_norm_epsilon());
  }

  // `packed` has each token's query, key and value.
  at::Tensor Attend(const at::Tensor& packed, int64_t tokens, bool training) const {
    const std::vector<at::Tensor> parts =
        packed.view({packed.size(0) / tokens, tokens, 3, config_.n_head(), -1}).unbind(2);
    return ops()
        .Attend(parts[0].transpose(1, 2), parts[1].transpose(1, 2), parts[2].transpose(1, 2),
                training ? config_.attn_pdrop() : 0)
        .transpose(1, 2)
        .reshape({-1, width_});
  }

  void AddTransformerBlock(const std::string& name) {
    const double usual = config_.initializer_range();
    // Every block adds to the residual stream twice.
    const double residual = usual / std::sqrt(2.0 * config_.n_layer());
    const Layer first_norm = AddNorm(name + "ln_1", width_);
    const std::string attention = name + "attn";
    const Function into_heads =
        AddAttentionAdapter(attention, AddLinear(attention, "c_attn", width_, 3 * width_, usual));
    const Function from_heads =
        AddAttentionAdapter(attention, AddLinear(attention, "c_proj", width_, width_, residual));
    const Layer second_norm = AddNorm(name + "ln_2", width_);
    const std::string mlp = name + "mlp";
    const Function feed_forward =
        AddExperts(mlp, {{AddLinear(mlp, "c_fc", width_, config_.n_inner(), usual)},
                         [this](const std::vector<at::Tensor>& up) { return ops().Gelu(up[0]); },
                         AddLinear(mlp, "c_proj", config_.n_inner(), width_, residual)});
    AddStage(
        {{EndBlock()}, [=, this](const at::Tensor& input, Mode mode) {
           const bool training = mode != Mode::kEvaluate;
           const auto dropped = [&](const at::Tensor& branch) {
             return Dropout(branch, config_.resid_pdrop(), training);
           };
           auto [x, normed] = AddAndNorm(input.flatten(0, 1), {}, first_norm);
           const at::Tensor heads = Attend(into_heads(normed, mode), input.size(1), training);
           std::tie(x, normed) = AddAndNorm(x, dropped(from_heads(heads, mode)), second_norm);
           return ops().AddResidual(x, dropped(feed_forward(normed, mode))).view(input.sizes());
         }});
  }

  v1::Model::Gpt2 config_;
  int64_t width_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> MakeGpt2(const ModelContext& context) {
  return std::make_unique<Gpt2>(context);
}

}  // namespace regatta
