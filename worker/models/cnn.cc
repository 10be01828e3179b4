#include <ATen/ops/linear.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "worker/models/conv_block.h"
#include "worker/models/model.h"

namespace regatta {
namespace {

// net = Sequential(Conv2d, ReLU, MaxPool2d, Conv2d, ReLU, MaxPool2d, Flatten, Linear, ReLU, Linear)
class Cnn final : public Model {
 public:
  explicit Cnn(const ModelContext& context)
      : Model(context),
        first_(AddLayer("net.0", {32, context.data.shape(0), 3, 3})),
        second_(AddLayer("net.3", {64, 32, 3, 3})),
        hidden_(AddLayer("net.7", {128, int64_t{64} * (context.data.shape(1) / 4) *
                                            (context.data.shape(2) / 4)})),
        output_(AddLayer("net.9", {context.data.classes(), 128})) {}

  at::Tensor Forward(const at::Tensor& input, bool /*training*/) override {
    at::Tensor x = ConvBlock(input, first_.weight, first_.bias);
    x = ConvBlock(x, second_.weight, second_.bias).flatten(1);
    x = at::linear(x, hidden_.weight, hidden_.bias).relu_();
    return at::linear(x, output_.weight, output_.bias);
  }

 private:
  Layer first_;
  Layer second_;
  Layer hidden_;
  Layer output_;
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
