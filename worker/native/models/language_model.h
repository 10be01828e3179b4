#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/native/models/lora.h"
#include "worker/native/models/model.h"

namespace regatta {

// What gpt2 and llama have in common: the head, and layers that take the job's adapters.
class LanguageModel : public Model {
 public:
  at::Tensor Logits(const at::Tensor& output) const override;
  Objective Score(const at::Tensor& output, const at::Tensor& labels, std::optional<double> weight,
                  at::ScalarType compute_type) const override;
  // Reports each expert's share of the routers' weights, and the mean rank of the adapters that are
  // pruned.
  void TakeFigures(double weight, v1::TaskResult& result) const override;

 protected:
  // A layer's computation, on [tokens, width].
  using Function = std::function<at::Tensor(const at::Tensor& x, Mode mode)>;
  struct Linear {
    // The name within its block's attention or `mlp`, such as "c_fc".
    std::string name;
    Layer layer;
    // GPT-2 stores a weight as [in, out].
    bool transposed = false;

    int64_t inputs() const { return layer.weight.size(transposed ? 0 : 1); }
    int64_t outputs() const { return layer.weight.size(transposed ? 1 : 0); }
  };
  // down(activation(up[0](x), up[1](x), ...)).
  struct FeedForward {
    std::vector<Linear> up;
    std::function<at::Tensor(const std::vector<at::Tensor>& inner)> activation;
    Linear down;
  };

  explicit LanguageModel(const ModelContext& context);

  // Returns the layer `scope`.NAME, with an adapter added if the job has adapters.
  Function AddAttentionAdapter(const std::string& scope, const Linear& linear);
  // Returns the feed-forward layers of `scope`, with the job's experts and their router if the job
  // has any.
  Function AddExperts(const std::string& scope, const FeedForward& base);
  // `table` is [vocabulary, width].
  void SetHead(at::Tensor table) { head_ = std::move(table); }

 private:
  struct Expert {
    std::vector<Adapter> up;
    Adapter down;
  };

  // Draws values that depend only on the job's seed and the name, so that all clients start alike.
  at::Tensor Draw(const std::string& name, at::IntArrayRef shape, const Distribution& from) const;
  Adapter AddAdapter(const std::string& scope, const Linear& linear);
  std::vector<at::Tensor> AddRouter(const std::string& scope, int64_t width);

  at::Tensor Apply(const Linear& linear, const at::Tensor& x, bool with_bias = true) const;
  // Returns `sum` plus the adapter's output for `x`. Each row of that output is weighted by `gate`,
  // if that is defined.
  at::Tensor Adapt(const at::Tensor& sum, const Adapter& adapter, const at::Tensor& x, Mode mode,
                   const at::Tensor& gate = {}) const;
  at::Tensor Gates(const std::vector<at::Tensor>& router, const at::Tensor& x, Mode mode) const;
  at::Tensor Mix(const FeedForward& base, const std::vector<Expert>& experts,
                 const at::Tensor& gates, const at::Tensor& x, Mode mode) const;
  void PenaliseTails(const std::vector<Expert>& experts) const;

  const v1::JobSpec spec_;
  const v1::Lora& lora_ = spec_.model().lora();
  uint32_t client_;
  at::Tensor head_;
  // For each expert: its gates, summed over the tokens and blocks that have been evaluated.
  mutable at::Tensor expert_use_;
};

}  // namespace regatta
