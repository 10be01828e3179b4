#include "common/job/encoding.h"
#include "worker/native/cpu_kernels/small_product.h"
#include "worker/native/models/model.h"

namespace regatta {
namespace {

// Sequential(Linear, ReLU, Dropout, Linear, ReLU, ..., Linear without bias) on flattened input.
class Mlp final : public Model {
 public:
  explicit Mlp(const ModelContext& context) : Model(context) {
    int64_t width = 1;
    for (const uint32_t extent : context.data.shape()) width *= extent;
    int position = 0;
    for (const int64_t next : context.spec.model().mlp().hidden()) {
      // The weight is stored transposed only for SmallProduct. Transposing costs a pass whenever
      // the weights travel, and BLAS gains nothing by it.
      const Order order =
          SmallProduct::SuitsColumns(next) ? Order::kOutputsLast : Order::kContiguous;
      const Layer layer =
          AddLayer(std::to_string(position), {next, width}, /*with_bias=*/true, order);
      const double dropout = position == 0 ? context.spec.model().mlp().dropout() : 0;
      AddStage({{EndBlock()}, [=, this](const at::Tensor& input, Mode mode) {
                  return ops().DenseBlock(input.flatten(1), layer.weight, layer.bias,
                                          mode == Mode::kEvaluate ? 0 : dropout);
                }});
      position += position == 0 ? 3 : 2;
      width = next;
    }
    const Layer output =
        AddLayer(std::to_string(position), {OutputsOf(context.spec, context.data), width},
                 /*with_bias=*/false);
    AddStage({{EndBlock()}, [=, this](const at::Tensor& x, Mode) {
                return ops().Linear(x, output.weight, {}, /*transposed=*/false);
              }});
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> MakeMlp(const ModelContext& context) {
  return std::make_unique<Mlp>(context);
}

}  // namespace regatta
