#include "tests/fuzz/targets.h"

#include <random>

#include "tests/support.h"

namespace regatta {
namespace {

// A quick, blind stand-in for `./dev fuzz`. A broken promise aborts the test.
TEST(FuzzTargets, AcceptTheirSeedsAndSurviveChangesToThem) {
  const TempFolder folder;
  for (const FuzzTarget& target : FuzzTargets()) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): it is to repeat.
    for (const std::string& seed : target.seeds) {
      EXPECT_TRUE(target.run(seed, folder.path())) << target.name << ": " << seed;
      int refused = 0;
      for (int i = 0; i < 300; ++i) {
        std::string changed = seed;
        changed.replace(random() % seed.size(), random() % 3, random() % 3,
                        seed[random() % seed.size()]);
        refused += target.run(changed, folder.path()) ? 0 : 1;
      }
      EXPECT_GT(refused, 0) << target.name;
    }
  }
}

}  // namespace
}  // namespace regatta
