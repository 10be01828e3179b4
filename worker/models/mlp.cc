#include <ATen/ops/dropout.h>
#include <ATen/ops/linear.h>

#include "worker/models/model.h"

namespace regatta {
namespace {

// Sequential(Linear, ReLU, Dropout, Linear, ReLU, ..., Linear without bias) on flattened input.
class Mlp final : public Model {
 public:
  explicit Mlp(const ModelContext& context)
      : Model(context), dropout_(context.spec.model().mlp().dropout()) {
    int64_t width = 1;
    for (const uint32_t extent : context.data.shape()) width *= extent;
    int position = 0;
    for (const int64_t next : context.spec.model().mlp().hidden()) {
      hidden_.push_back(AddLayer(std::to_string(position), {next, width}));
      position += position == 0 ? 3 : 2;
      width = next;
    }
    output_ =
        AddLayer(std::to_string(position), {context.data.classes(), width}, /*with_bias=*/false);
  }

  at::Tensor Forward(const at::Tensor& input, bool training) override {
    at::Tensor x = input.flatten(1);
    for (const Layer& layer : hidden_) {
      x = at::linear(x, layer.weight, layer.bias).relu_();
      if (&layer == hidden_.data()) x = at::dropout(x, dropout_, training);
    }
    return at::linear(x, output_.weight);
  }

 private:
  double dropout_;
  std::vector<Layer> hidden_;
  Layer output_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> MakeMlp(const ModelContext& context) {
  return std::make_unique<Mlp>(context);
}

}  // namespace regatta
