#include <cmath>
#include <numeric>

#include "absl/strings/escaping.h"
#include "common/job/privacy_budget.h"
#include "common/privacy/masks.h"
#include "common/privacy/summands.h"
#include "common/privacy/wide_numbers.h"
#include "engine/site/policy.h"
#include "tests/support.h"

namespace regatta {
namespace {

std::string FromHex(std::string_view hex) {
  std::string bytes;
  EXPECT_TRUE(absl::HexStringToBytes(hex, &bytes));
  return bytes;
}

TEST(Privacy, TheCiphersGiveTheirPublishedVectors) {
  // RFC 7748, section 6.1.
  EXPECT_EQ(Agree(FromHex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a"),
                  FromHex("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f")),
            FromHex("4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"));
  EXPECT_EQ(Agree(RandomBytes(kKeyBytes), std::string(kKeyBytes, '\0')), std::nullopt);
  // Test case 14 of the specification of GCM.
  const std::string zeros(kKeyBytes, '\0');
  std::string sealed = Seal(zeros, zeros.substr(16));
  EXPECT_EQ(sealed, FromHex("cea7403d4d606b6e074ec5d3baf39d18d0d1c8a799996bf0265b98b5d48ab919"));
  EXPECT_EQ(Unseal(zeros, sealed), zeros.substr(16));
  sealed[3] = 'x';
  EXPECT_EQ(Unseal(zeros, sealed), std::nullopt);
}

TEST(Privacy, TheThresholdsSharesGiveASecretAndFewerDoNot) {
  Random random(1);
  for (const uint32_t threshold : {3, 20, 128}) {
    std::vector<uint32_t> holders(255);
    std::iota(holders.begin(), holders.end(), 0);
    const std::string secret = RandomBytes(kKeyBytes);
    const SecretShares all = SplitSecret(secret, holders, threshold);
    random.Shuffle(holders);
    SecretShares some;
    for (uint32_t i = 0; i < threshold; ++i) some.insert(*all.find(holders[i]));
    EXPECT_EQ(JoinSecret(some), secret);
    some.erase(some.begin());
    EXPECT_NE(JoinSecret(some), secret);
  }
}

TEST(Privacy, FiguresOfAnySizeAddUpAndOneThatIsNotFiniteSpoilsOnlyItself) {
  const Summands first = {{"a", {1e30, -3e-18, -5}}, {"b", {1}}};
  const SummandShape shape = ShapeOf(first);
  std::string sum = PackSummands(first, shape);
  AddWide(PackSummands({{"a", {-2e30, 1e-18, 5}}, {"b", {INFINITY}}}, shape), false, sum);
  const Summands total = UnpackSummands(sum, shape);
  EXPECT_DOUBLE_EQ(static_cast<double>(total.at("a")[0]), -1e30);
  EXPECT_DOUBLE_EQ(static_cast<double>(total.at("a")[1]), -2e-18);
  EXPECT_EQ(total.at("a")[2], 0);
  EXPECT_TRUE(std::isnan(total.at("b")[0]));
}

TEST(Privacy, EpsilonIsThatOfDpAccounting) {
  EXPECT_NEAR(EpsilonOf(1, 1e-5), 4.3772, 1e-3);
  EXPECT_NEAR(EpsilonOf(100 / 25.0, 1e-5), 9.9973, 1e-3);
  EXPECT_NEAR(EpsilonOf(50 / 100.0, 1e-5), 2.9432, 1e-3);
  // Here e to the epsilon overflows. The loss is then nearly normal.
  EXPECT_NEAR(EpsilonOf(1e6, 1e-5), 5e5 + 4264.9, 2);
}

TEST(Privacy, ASettingThatCannotHoldIsRefusedByName) {
  const std::string noise = R"(privacy.differential={"clip_norm": 1, "noise_multiplier": 1})";
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"workers.count=2"}, "privacy.secure_aggregation: it takes a workers.count of 3"},
      {{"privacy.secure_aggregation.threshold=3"}, "threshold"},
      {{"workers.min=3"}, "workers.min: is lower than the threshold"},
      {{"strategy.fedavg.fraction=0.5"}, "strategy.fedavg.fraction"},
      {{"strategy.fedavg.aggregator.median={}"}, "strategy.fedavg.aggregator"},
      {{"strategy.fedavg.aggregator.norm_clip.max_norm=1"}, "strategy.fedavg.aggregator"},
      {{"compression=int8"}, "compression"},
      {{"strategy.diloco={}"}, "privacy: it needs the strategy fedavg"},
      {{"data.partition.balanced={}"}, "data.partition"},
      {{"data.partition.strided={}", "data.csv.path=a.csv", "data.csv.label=y"}, "data.partition"},
      {{"evaluation.best.metric=auc"}, "evaluation.metrics"},
      {{noise, "strategy.fedavg.weighting=samples"}, "weighting"},
      {{noise, "evaluation.patience=2"}, "evaluation.patience"},
      {{noise, "class_weights=balanced"}, "class_weights"},
      {{noise, "privacy.differential.max_epsilon=4"}, "one round already costs 4.377"},
      {{noise, "privacy.secure_aggregation.range=2"}, "room for the noise"},
      {{"privacy.differential.clip_norm=1"}, "noise_multiplier: is needed"},
      {{"privacy={}"}, "privacy: give it"}};
  const std::vector<std::string> base = {"workers.count=6", "data.partition.local={}",
                                         "privacy.secure_aggregation={}"};
  EXPECT_EQ(JobWith(base).privacy().secure_aggregation().threshold(), 4);
  EXPECT_EQ(JobWith(base).workers().min(), 4);
  for (auto [settings, message] : cases) {
    settings.insert(settings.begin(), base.begin(), base.end());
    EXPECT_TRUE(FailsWith(ParseJob(kSmallestJob, settings), message));
  }
}

TEST(Policy, AFileThatCouldBeMeantInTwoWaysIsRefused) {
  for (const auto& [text, message] : std::map<std::string, std::string>{
           {"", "empty"},
           {"[]", "object"},
           {R"({"users": []})", "users: is empty"},
           {R"({"privacy": {"secure_aggregation": null}})", "privacy.secure_aggregation: is empty"},
           {R"({"user": ["ada"]})", "Did you mean \"users\""},
           {R"({"models": ["mpl"]})", "Did you mean \"mlp\""},
           {R"({"scripts": ["sha256:12"]})", "worker digest"},
           {R"({"paths": ["study/*.csv"]})", "paths"},
           {R"({"privacy": {"differential": {}}})", "max_epsilon: is needed"}}) {
    EXPECT_TRUE(FailsWith(ParsePolicy(text), message));
  }
}

TEST(Policy, PathsAndColumnsCannotBeGotRound) {
  const v1::SitePolicy policy =
      ParsePolicy(R"({"paths": ["./study/", "site2.csv"], "columns": ["Age ", "outcome"]})")
          .value();
  const auto rule = [&](const std::string& setting) {
    v1::Assignment assignment;
    assignment.set_slot(2);
    *assignment.mutable_job() =
        JobWith({R"(data.csv={"path": "study/a.csv", "label": "outcome", "features": ["age"]})",
                 "data.partition.local={}", setting});
    const std::string text = RuleAgainst(policy, assignment, [](const Path&) { return false; });
    return text.substr(0, text.find(':'));
  };
  for (const char* path : {"study", "./study//deep/b.csv", "site{shard}.csv"})
    EXPECT_EQ(rule(absl::StrCat("data.csv.path=", path)), "") << path;
  for (const char* path :
       {"study2/a.csv", "study/../a.csv", "study/link/../a.csv", "/study/a.csv", "."}) {
    EXPECT_EQ(rule(absl::StrCat("data.csv.path=", path)), "paths") << path;
    EXPECT_EQ(rule(absl::StrCat("data.csv.test_path=", path)), "paths") << path;
  }
  for (const char* setting : {"data.csv.features=null", R"(data.csv.features=["age", "name"])",
                              "data.csv.label=1", "data.hdf5.path=study/a.csv"})
    EXPECT_EQ(rule(setting), "columns") << setting;
}

TEST(Policy, AHuggingFaceNameIsAPathOnlyIfItLeadsToTheSitesDisk) {
  const v1::SitePolicy policy =
      ParsePolicy(R"({"paths": ["study"], "scripts": ["huggingface"]})").value();
  const auto allows = [&](const std::string& model, const std::string& data) {
    v1::Assignment assignment;
    assignment.mutable_job()->mutable_model()->mutable_huggingface()->set_name(model);
    assignment.mutable_job()->mutable_data()->mutable_dataset()->set_path(data);
    const auto is_there = [](const Path& path) { return *path.begin() != "hub"; };
    return RuleAgainst(policy, assignment, is_there).empty();
  };
  EXPECT_TRUE(allows("hub/model", "hub/texts"));
  EXPECT_TRUE(allows("study/model", "study/texts.csv"));
  EXPECT_FALSE(allows("hub/model", "wards/texts.csv"));
  for (const char* model : {"wards/model", "hub/../../model", "/hub/model"})
    EXPECT_FALSE(allows(model, "hub/texts")) << model;
}

}  // namespace
}  // namespace regatta
