#include <cstdlib>
#include <numeric>

#include "absl/cleanup/cleanup.h"
#include "engine/order/batch_plan.h"
#include "tests/support.h"
#include "worker/native/data/builtin.h"
#include "worker/native/data/idx.h"
#include "worker/native/data/sources.h"
#include "worker/native/data/subset.h"

namespace regatta {
namespace {

using std::string_literals::operator""s;
using testing::ElementsAre;

// Two images of one by two pixels, and their labels.
std::string Images() { return "\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x02\x00\xFF\x33\x66"s; }
std::string Labels() { return "\0\0\x08\x01\0\0\0\x02\x02\x00"s; }
std::string GzippedLabels() {
  return "\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\x63\x60\xe0\x60\x64\x60\x60\x60\x62\x62\x00\x00\x9b\xce\xaa\xa7\x0a\x00\x00\x00"s;
}

void WriteSet(const TempFolder& folder, const Path& name, const std::string& suffix = "") {
  for (size_t i = 0; i < kIdxNames.size(); ++i) {
    folder.Write(name / absl::StrCat(kIdxNames[i], suffix), i % 2 == 0 ? Images() : Labels());
  }
}

DataContext ContextIn(const TempFolder& folder) {
  return {.data_dir = folder.path(), .cache_dir = folder / "cache", .mirror = ""};
}

TEST(Idx, GivesNormalisedBatches) {
  const TempFolder folder;
  WriteSet(folder, "set");
  Discard(folder / "set/t10k-labels-idx1-ubyte");
  folder.Write("set/t10k-labels.idx1-ubyte.gz", GzippedLabels());
  const v1::JobSpec job =
      JobWith({"data.idx.path=set", "data.normalize.mean=[0.2]", "data.normalize.std=[0.5]"});
  const Dataset data = LoadDataset(job, ContextIn(folder)).value();
  EXPECT_EQ(data.found.classes(), 3);
  std::vector<float> inputs(4);
  std::vector<int64_t> labels(2);
  Gather(data.test, std::vector<uint32_t>{1, 0}, job.data().normalize(), inputs.data(),
         labels.data());
  EXPECT_THAT(inputs, testing::Pointwise(testing::FloatNear(1e-6), {0.0, 0.4, -0.4, 1.6}));
  EXPECT_THAT(labels, ElementsAre(0, 2));
}

TEST(Idx, EveryTruncationAndFalseClaimNamesTheFile) {
  const TempFolder folder;
  for (const std::string& whole : {Images(), GzippedLabels()}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_TRUE(FailsWith(ReadIdxFile(folder.Write("cut", whole.substr(0, size))), "/cut is"))
          << size;
    }
  }
  const auto read = [&](const std::string& bytes) { return ReadIdxFile(folder.Write("f", bytes)); };
  EXPECT_TRUE(FailsWith(read(Labels() + "x"), "longer than its header"));
  EXPECT_TRUE(FailsWith(read("<html>Not found</html>"), "not an IDX file"));
  EXPECT_TRUE(FailsWith(read("\0\0\x08\x03"s + std::string(12, '\xFF')), "limit of 64 GiB"));
  EXPECT_TRUE(FailsWith(read("\0\0\x08\x01\xFF\xFF\xFF\xFFxy"s), "after 2 of 4294967295 bytes"));
  std::string damaged = GzippedLabels();
  damaged[damaged.size() - 6] ^= 1;
  EXPECT_FALSE(read(damaged).ok());
}

class BuiltinTest : public testing::Test {
 protected:
  TempFolder folder;
  DataContext context = ContextIn(folder);
  BuiltinSource source{
      .name = "tiny",
      .sha256 = {"0107b901925f31f133910832074b512f99a891cc6a168e5a3cad1ac7f8ea6ac4",
                 "431bcab1dd172ba755db1bce18699cb2f928cce44b52232c8939261fef2d75ad",
                 "0107b901925f31f133910832074b512f99a891cc6a168e5a3cad1ac7f8ea6ac4",
                 "431bcab1dd172ba755db1bce18699cb2f928cce44b52232c8939261fef2d75ad"},
      .debian_package = "",
      .debian_folder = "usr/share/regatta-tiny",
      .urls = {"file://" + (folder / "gone").string(),
               "file://" + (folder / "publisher").string()}};
};

TEST_F(BuiltinTest, IsCachedAndADamagedCacheIsFilledAgain) {
  WriteSet(folder, "publisher", ".gz");
  ASSERT_OK(LoadSource(source, context).status());
  folder.Write("cache/tiny/train-labels-idx1-ubyte", Images());
  EXPECT_THAT(LoadSource(source, context).value().train.labels, ElementsAre(2, 0));
  Discard(folder / "publisher");
  ASSERT_OK(LoadSource(source, context).status());
}

TEST_F(BuiltinTest, AMirrorReplacesThePublisherAndIsChecked) {
  WriteSet(folder, "publisher", ".gz");
  WriteSet(folder, "mirror/tiny", ".gz");
  folder.Write("mirror/tiny/t10k-labels-idx1-ubyte.gz", Labels().replace(9, 1, "\x01"));
  context.mirror = "file://" + (folder / "mirror/").string();
  EXPECT_TRUE(
      FailsWith(LoadSource(source, context), "t10k-labels-idx1-ubyte.gz fails its checksum"));
  EXPECT_FALSE(Exists(folder / "cache/tiny/train-images-idx3-ubyte"));
}

TEST_F(BuiltinTest, ComesFromDebianEvenWithoutTheSystemsPackageLists) {
  WriteSet(folder, "package/usr/share/regatta-tiny", ".gz");
  // It knows the package only once it has lists of its own.
  const Path apt = folder.Write("bin/apt-get",
                                "#!/bin/sh\ncase \"$*\" in\n"
                                "*Lists=*update) touch lists/ok;;\n"
                                "*Lists=*'download tiny') cp lists/ok tiny.deb;;\n"
                                "*) exit 100;;\nesac\n");
  const Path dpkg =
      folder.Write("bin/dpkg-deb",
                   absl::StrCat("#!/bin/sh\ncp -r '", (folder / "package").string(), "' \"$3\"\n"));
  for (const Path& tool : {apt, dpkg})
    std::filesystem::permissions(tool, std::filesystem::perms::owner_all);
  const char* inherited = std::getenv("PATH");
  const std::string path = inherited == nullptr ? "" : inherited;
  const absl::Cleanup restore = [&] { setenv("PATH", path.c_str(), 1); };
  setenv("PATH", absl::StrCat((folder / "bin").string(), ":", path).c_str(), 1);
  source.debian_package = "tiny";
  ASSERT_OK(LoadSource(source, context).status());
}

std::vector<int32_t> TenClasses() {
  std::vector<int32_t> labels(5003);
  for (size_t i = 0; i < labels.size(); ++i) labels[i] = static_cast<int32_t>(i % 10);
  return labels;
}

TEST(Partition, EverySampleIsInExactlyOneShard) {
  std::vector<uint32_t> all(5003);
  std::iota(all.begin(), all.end(), 0);
  for (const char* kind :
       {"strided={}", "dirichlet.alpha=1e-6", "dirichlet.alpha=0.3", "dirichlet.alpha=1e6"}) {
    const v1::JobSpec job = JobWith({absl::StrCat("data.partition.", kind), "workers.count=7"});
    std::vector<uint32_t> joined;
    for (uint32_t shard = 0; shard < 7; ++shard) {
      const std::vector<uint32_t> own =
          ShardSplit(Plan(job), TenClasses().size(), TenClasses()).IndicesOf(shard);
      joined.insert(joined.end(), own.begin(), own.end());
    }
    std::ranges::sort(joined);
    EXPECT_EQ(joined, all) << kind;
  }
}

// A share of Dirichlet(a, a, a, a) has the variance 3 / (16 * (4a + 1)).
TEST(Partition, DirichletSharesHaveTheVarianceOfTheClosedForm) {
  const std::vector<int32_t> one_class(500);
  for (const double alpha : {0.1, 2.0}) {
    v1::JobSpec job =
        JobWith({absl::StrCat("data.partition.dirichlet.alpha=", alpha), "workers.count=4"});
    double variance = 0;
    for (int seed = 0; seed < 4000; ++seed) {
      job.set_seed(seed);
      const double share =
          static_cast<double>(
              ShardSplit(Plan(job), one_class.size(), one_class).IndicesOf(1).size()) /
          500;
      variance += (share - 0.25) * (share - 0.25) / 4000;
    }
    EXPECT_NEAR(variance / (3 / (16 * (4 * alpha + 1))), 1, 0.08) << alpha;
  }
}

TEST(Partition, RoundsOfStepsWalkThroughEachEpochOnceInANewOrder) {
  const v1::JobSpec job = JobWith({"strategy.fedavg.local_steps=3", "batch_size=4"});
  std::vector<uint32_t> shard(14);
  std::iota(shard.begin(), shard.end(), 100);
  std::vector<uint32_t> seen;
  for (uint64_t round = 0; round < 3; ++round) {
    // As on a different worker each time.
    SampleStream stream(shard, 1, 0);
    const BatchPlan plan = FixedPlan(Plan(job), round, round + 1, shard.size());
    while (const std::optional<PlannedBatch> batch = plan().value()) {
      for (const uint32_t sample : stream.Slice(batch->begin, batch->end)) seen.push_back(sample);
    }
  }
  ASSERT_EQ(seen.size(), 14 + 14 + 4);
  const std::span<const uint32_t> first = std::span(seen).first(14);
  const std::span<const uint32_t> second = std::span(seen).subspan(14, 14);
  EXPECT_TRUE(std::ranges::is_permutation(first, shard));
  EXPECT_TRUE(std::ranges::is_permutation(second, shard));
  EXPECT_FALSE(std::ranges::equal(first, second));
}

}  // namespace
}  // namespace regatta
