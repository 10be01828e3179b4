#include "coordinator/service/upload_layouts.h"
#include "tests/support.h"

namespace regatta {
namespace {

class UploadLayoutTest : public testing::Test {
 protected:
  static TensorInfo Inner(uint64_t size, DType dtype = DType::kU8) {
    return {"inner", dtype, {size}, v1::TENSOR_ROLE_INNER_STATE};
  }

  const Plan script{JobWith(
      {R"(model={"script": {"path": "train.py"}})", "data={}", "strategy.diloco.transport=mesh"})};
  const TensorInfo weight{"weight", DType::kF32, {2}};
  const TensorInfo frozen{"frozen", DType::kF32, {2}, v1::TENSOR_ROLE_FROZEN};
  const TensorInfo outer{"outer", DType::kF32, {2}, v1::TENSOR_ROLE_OUTER_STATE};
};

TEST_F(UploadLayoutTest, AScriptsMeshStartsWithItsModelAndThenTheOuterState) {
  EXPECT_EQ(CheckStartLayout(script, {weight, frozen, outer}), absl::OkStatus());
  EXPECT_FALSE(CheckStartLayout(script, {weight, outer, frozen}).ok());
}

TEST_F(UploadLayoutTest, OnlyTheUsersOwnCodeDescribesItsInnerStateAfresh) {
  EXPECT_EQ(CheckLaterLayout(script, {weight}, {weight, Inner(3)}), absl::OkStatus());
  EXPECT_EQ(CheckLaterLayout(script, {weight, Inner(3)}, {weight, Inner(9)}), absl::OkStatus());
  EXPECT_FALSE(CheckLaterLayout(script, {weight}, {weight, Inner(3, DType::kF32)}).ok());
  EXPECT_FALSE(CheckLaterLayout(script, {weight, outer}, {weight, Inner(3)}).ok());
  const Plan built_in(JobWith({"strategy.ddp={}"}));
  EXPECT_FALSE(CheckLaterLayout(built_in, {weight, Inner(3)}, {weight, Inner(9)}).ok());
}

}  // namespace
}  // namespace regatta
