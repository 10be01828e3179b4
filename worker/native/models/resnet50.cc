#include <ATen/ops/conv2d.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job/encoding.h"
#include "worker/native/models/model.h"

namespace regatta {
namespace {

constexpr std::array kBottlenecksPerLayer = {3, 4, 6, 3};
constexpr int64_t kExpansion = 4;

// A convolution without bias, the BatchNorm after it, and then ReLU if `relu`.
struct NormedConv {
  const Operators* ops;
  at::Tensor filters;
  int64_t stride = 1;
  BatchNormLayer norm = {};
  bool relu = true;

  // A `shortcut` is added before the ReLU.
  at::Tensor operator()(const at::Tensor& input, Mode mode, const at::Tensor& shortcut = {}) const {
    const at::Tensor x = filters.size(2) == 1 && stride == 1
                             ? ops->PointwiseConv(input, filters)
                             : at::conv2d(input, filters, {}, stride, filters.size(2) / 2);
    // An epoch's last batch may have one value per channel, which has no variance to measure.
    const bool measure = mode != Mode::kEvaluate && x.numel() > x.size(1);
    const bool repeated = measure && mode == Mode::kRepeat;
    return ops->BatchNorm(x, repeated ? BatchNormLayer{norm.scale, norm.shift} : norm, measure,
                          shortcut, relu);
  }
};

// torchvision's ResNet-50, whose bottlenecks stride in their 3 x 3 convolution.
class ResNet50 final : public Model {
 public:
  explicit ResNet50(const ModelContext& context) : Model(context) {
    int64_t channels = 64;
    const NormedConv stem = AddNormedConv("conv1", "bn1", context.data.shape(0), channels, 7, 2);
    AddStage({{EndBlock()}, [=, this](const at::Tensor& images, Mode mode) {
                return ops().MaxPool(stem(images.contiguous(at::MemoryFormat::ChannelsLast), mode));
              }});
    for (size_t layer = 0; layer < kBottlenecksPerLayer.size(); ++layer) {
      const int64_t width = 64 << layer;
      for (int i = 0; i < kBottlenecksPerLayer[layer]; ++i) {
        AddBottleneck(absl::StrCat("layer", layer + 1, ".", i, "."), channels, width,
                      i == 0 && layer > 0 ? 2 : 1);
        channels = kExpansion * width;
      }
    }
    const Layer head = AddLayer("fc", {OutputsOf(context.spec, context.data), channels});
    AddStage({{EndBlock()}, [=, this](const at::Tensor& x, Mode) {
                return ops().Linear(x.mean({2, 3}), head.weight, head.bias, /*transposed=*/false);
              }});
  }

 private:
  NormedConv AddNormedConv(const std::string& conv, const std::string& norm, int64_t in,
                           int64_t out, int64_t side, int64_t stride) {
    const Distribution kaiming{Distribution::kNormal,
                               std::sqrt(2 / static_cast<double>(out * side * side))};
    NormedConv made{&ops(), AddParameter(conv + ".weight", {out, in, side, side}, kaiming), stride};
    const Layer affine = AddNorm(norm, out);
    made.norm.scale = affine.weight;
    made.norm.shift = affine.bias;
    made.norm.mean = AddBuffer(norm + ".running_mean", at::zeros({out}));
    made.norm.variance = AddBuffer(norm + ".running_var", at::ones({out}));
    made.norm.batches = AddBuffer(norm + ".num_batches_tracked", at::zeros({}, at::kLong));
    return made;
  }

  void AddBottleneck(const std::string& name, int64_t in, int64_t width, int64_t stride) {
    const int64_t out = kExpansion * width;
    const NormedConv narrow = AddNormedConv(name + "conv1", name + "bn1", in, width, 1, 1);
    const NormedConv mix = AddNormedConv(name + "conv2", name + "bn2", width, width, 3, stride);
    const NormedConv widen = AddNormedConv(name + "conv3", name + "bn3", width, out, 1, 1);
    std::optional<NormedConv> shortcut;
    if (in != out) {
      shortcut = AddNormedConv(name + "downsample.0", name + "downsample.1", in, out, 1, stride);
      shortcut->relu = false;
    }
    AddStage({{EndBlock()}, [=](const at::Tensor& x, Mode mode) {
                const at::Tensor mixed = mix(narrow(x, mode), mode);
                return widen(mixed, mode, shortcut ? (*shortcut)(x, mode) : x);
              }});
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> MakeResNet50(const ModelContext& context) {
  if (context.data.shape_size() != 3) {
    return absl::FailedPreconditionError(
        absl::StrCat("resnet50 takes images, but a sample has the shape [",
                     absl::StrJoin(context.data.shape(), ", "), "]. Use the mlp."));
  }
  return std::make_unique<ResNet50>(context);
}

}  // namespace regatta
