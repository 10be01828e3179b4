#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job/encoding.h"
#include "worker/native/models/model.h"

namespace regatta {
namespace {

// net = Sequential(Conv2d, ReLU, MaxPool2d, Conv2d, ReLU, MaxPool2d, Flatten, Linear, ReLU, Linear)
class Cnn final : public Model {
 public:
  explicit Cnn(const ModelContext& context) : Model(context) {
    const auto& shape = context.data.shape();
    const Layer first = AddLayer("net.0", {32, shape[0], 3, 3});
    const Layer second = AddLayer("net.3", {64, 32, 3, 3});
    AddStage({{EndBlock()}, [=, this](const at::Tensor& images, Mode) {
                const at::Tensor x = ops().ConvBlock(images, first.weight, first.bias,
                                                     at::MemoryFormat::ChannelsLast);
                return ops()
                    .ConvBlock(x, second.weight, second.bias, at::MemoryFormat::Contiguous)
                    .flatten(1);
              }});
    const Layer hidden = AddLayer("net.7", {128, int64_t{64} * (shape[1] / 4) * (shape[2] / 4)});
    const Layer output = AddLayer("net.9", {OutputsOf(context.spec, context.data), 128});
    AddStage(
        {{EndBlock()}, [=, this](const at::Tensor& features, Mode) {
           const at::Tensor x =
               ops().Linear(features, hidden.weight, hidden.bias, /*transposed=*/false).relu_();
           return ops().Linear(x, output.weight, output.bias, /*transposed=*/false);
         }});
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> MakeCnn(const ModelContext& context) {
  const auto& shape = context.data.shape();
  if (shape.size() != 3 || shape[1] < 4 || shape[2] < 4) {
    return absl::FailedPreconditionError(
        absl::StrCat("the cnn takes images of at least 4 by 4, but a sample has the shape [",
                     absl::StrJoin(shape, ", "), "]. Use the mlp."));
  }
  return std::make_unique<Cnn>(context);
}

}  // namespace regatta
