#include "worker/native/check/judge.h"

#include <gmock/gmock.h>

#include "tests/support.h"

namespace regatta {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

internal::Trial TrialOf(const char* model, bool tuned, double from_reference, double speed) {
  internal::Trial trial;
  trial.set_model(model);
  trial.set_precision("bf16");
  trial.set_tuned(tuned);
  trial.mutable_from_reference()->set_gradient(from_reference);
  trial.mutable_from_reference()->set_parameter("the gradient of w");
  if (tuned) *trial.mutable_from_plain() = trial.from_reference();
  trial.set_samples_per_second(speed);
  return trial;
}

class Judging : public testing::Test {
 protected:
  Judgement On(const char* kind) const {
    v1::Device device;
    device.set_kind(kind);
    device.set_name("the device");
    return Judge(record, device);
  }

  void EndAt(size_t trial, const char* failure) {
    record.unfinished = record.trials[trial];
    record.trials.resize(trial);
    record.failure = failure;
  }

  CheckRecord record{.trials = {TrialOf("gpt2", false, 0.01, 10), TrialOf("llama", false, 0.01, 10),
                                TrialOf("gpt2", true, 0.012, 30),
                                TrialOf("llama", true, 0.009, 11)}};
};

TEST_F(Judging, ARightAndFasterPathIsUsed) {
  const Judgement judgement = On("cuda");
  EXPECT_TRUE(judgement.device.ok() && judgement.tuned_path.ok() && judgement.lasting);
  EXPECT_THAT(judgement.verdict.tuned_models(), ElementsAre("gpt2", "llama"));
  EXPECT_EQ(judgement.verdict.plain_reason(), "");
}

TEST_F(Judging, ASlowerPathIsLeftOutForThatModelAndIsNoFault) {
  record.trials[3].set_samples_per_second(9);
  const Judgement judgement = On("cuda");
  EXPECT_TRUE(judgement.tuned_path.ok());
  EXPECT_THAT(judgement.verdict.tuned_models(), ElementsAre("gpt2"));
  EXPECT_THAT(judgement.verdict.plain_reason(),
              HasSubstr("only for llama, where the tuned path was not faster"));
}

TEST_F(Judging, APathThatIsWrongForOneModelIsUsedForNone) {
  for (const double off : {0.1, std::numeric_limits<double>::quiet_NaN()}) {
    record.trials[3] = TrialOf("llama", true, off, 100);
    const Judgement judgement = On("cuda");
    EXPECT_TRUE(judgement.device.ok() && judgement.lasting);
    EXPECT_TRUE(FailsWith(judgement.tuned_path, "wrong for llama in bf16: the gradient of w is"));
    EXPECT_THAT(judgement.verdict.tuned_models(), IsEmpty());
  }
  EXPECT_TRUE(FailsWith(On("cpu").device, "Do not train on this machine"));
}

TEST_F(Judging, AWrongLossAloneIsAFault) {
  record.trials[2].mutable_from_plain()->set_loss(0.1);
  EXPECT_TRUE(FailsWith(On("cuda").tuned_path, "the loss is 10% away from the plain path"));
}

TEST_F(Judging, ACrashIsBlamedOnThePathThatWasRunning) {
  EndAt(3, "it was killed");
  EXPECT_TRUE(On("cuda").device.ok());
  EXPECT_TRUE(FailsWith(On("cuda").tuned_path, "failed for llama in bf16: it was killed"));
  EXPECT_THAT(On("cuda").verdict.tuned_models(), IsEmpty());
  EndAt(1, "it was killed");
  EXPECT_TRUE(FailsWith(On("cuda").device, "--device cpu"));
}

TEST_F(Judging, ACardThatComputesWronglyCannotTrain) {
  record.trials[0] = TrialOf("gpt2", false, 0.6, 10);
  EXPECT_TRUE(FailsWith(On("cuda").device, "60% away from float32 on the CPU"));
}

TEST_F(Judging, ACheckWithoutMemoryProvesNothingAndIsNotKept) {
  EndAt(1, "too little memory");
  record.passing = true;
  const Judgement judgement = On("cuda");
  EXPECT_TRUE(judgement.device.ok());
  EXPECT_FALSE(judgement.lasting);
  EXPECT_THAT(judgement.verdict.tuned_models(), IsEmpty());
  EXPECT_THAT(judgement.verdict.plain_reason(), HasSubstr("could not finish"));
}

}  // namespace
}  // namespace regatta
