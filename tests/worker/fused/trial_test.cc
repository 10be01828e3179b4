// The check's own comparison, of whole models in bfloat16: it passes the fused operators, and does
// not pass operators with a mistake in them.
#include "worker/native/training/trial.h"

#include <ATen/Context.h>

#include "tests/support.h"
#include "worker/native/check/judge.h"
#include "worker/native/cuda/fused/fused_operators.h"

namespace regatta {
namespace {

absl::Status JudgementOf(std::string_view kind, const Operators& tuned) {
  const TrialModel& model = *std::ranges::find(TrialModels(), kind, &TrialModel::kind);
  const at::Device place = at::hasCUDA() ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU);
  const TrialOutcome reference = TakeTrialSteps(model, {}).value();
  const TrialOutcome plain = TakeTrialSteps(model, {place, "bf16"}).value();
  const TrialOutcome found = TakeTrialSteps(model, {place, "bf16", &tuned}).value();
  CheckRecord record;
  for (const TrialOutcome* outcome : {&plain, &found}) {
    internal::Trial& trial = record.trials.emplace_back();
    trial.set_model(model.kind);
    trial.set_precision("bf16");
    trial.set_tuned(outcome == &found);
    *trial.mutable_from_reference() = DifferenceOf(*outcome, reference);
    if (trial.tuned()) *trial.mutable_from_plain() = DifferenceOf(found, plain);
    std::cout << NameOf(trial) << (trial.tuned() ? ", tuned: " : ", plain: ")
              << trial.from_reference().gradient() << '\n';
  }
  v1::Device gpu;
  gpu.set_kind("cuda");
  const Judgement judgement = Judge(record, gpu);
  return judgement.device.ok() ? judgement.tuned_path : judgement.device;
}

TEST(FusedModels, PassTheCheck) {
  for (const char* kind : {"mlp", "cnn", "gpt2", "llama"})
    EXPECT_EQ(JudgementOf(kind, FusedOperators()), absl::OkStatus());
}

// Each mistake leaves the forward pass nearly or wholly as it was.
class Mistaken final : public Operators {
 public:
  at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& cos,
                    const at::Tensor& sin) const override {
    return Operators::Rotate(heads, cos, sin.neg());
  }
  at::Tensor Gelu(const at::Tensor& x) const override { return Operators::Gelu(Leaking(x)); }
  at::Tensor ConvBlock(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                       at::MemoryFormat format) const override {
    return Operators::ConvBlock(x, weight, bias.detach().add(bias.mul(0)), format);
  }
  at::Tensor BatchNorm(const at::Tensor& x, const BatchNormLayer& layer, bool measure,
                       const at::Tensor& shortcut, bool relu) const override {
    return Operators::BatchNorm(Leaking(x), layer, measure, shortcut, relu);
  }

 private:
  // The same values, with an eighth less gradient.
  static at::Tensor Leaking(const at::Tensor& x) { return x.lerp(x.detach(), 0.125); }
};

TEST(FusedModels, WouldNotPassWithAMistake) {
  for (const char* kind : {"cnn", "gpt2", "llama"})
    EXPECT_TRUE(FailsWith(JudgementOf(kind, Mistaken()), "the tuned path is wrong")) << kind;
}

TEST(FusedResNet, PassesTheCheckAndWouldNotWithAMistake) {
  EXPECT_EQ(JudgementOf("resnet50", FusedOperators()), absl::OkStatus());
  EXPECT_TRUE(FailsWith(JudgementOf("resnet50", Mistaken()), "the tuned path is wrong"));
}

}  // namespace
}  // namespace regatta
