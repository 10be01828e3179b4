// libFuzzer's entry points. FUZZ_TARGET names the target, and FUZZ_FOLDER has its corpus and files.

#include <algorithm>
#include <cstdlib>

#include "absl/log/absl_check.h"
#include "absl/strings/str_cat.h"
#include "tests/fuzz/targets.h"

namespace regatta {
namespace {

struct Chosen {
  FuzzTarget target;
  Path folder;
};

const Chosen& Choose() {
  static const Chosen kChosen = [] {
    const char* name = std::getenv("FUZZ_TARGET");
    const char* folder = std::getenv("FUZZ_FOLDER");
    ABSL_CHECK(name != nullptr && folder != nullptr) << "start it with ./dev fuzz";
    const std::vector<FuzzTarget> targets = FuzzTargets();
    const auto target = std::ranges::find(targets, name, &FuzzTarget::name);
    ABSL_CHECK(target != targets.end()) << "there is no target " << name;
    return Chosen{*target, folder};
  }();
  return kChosen;
}

}  // namespace

// NOLINTNEXTLINE(misc-use-internal-linkage): libFuzzer calls these two.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const Path corpus = Choose().folder / "corpus";
  ABSL_CHECK_OK(MakeFolders(corpus));
  for (int i = 0; const std::string& seed : Choose().target.seeds) {
    ABSL_CHECK_OK(WriteWholeFile(corpus / absl::StrCat("seed-", i++), seed));
  }
  return 0;
}

// NOLINTNEXTLINE(misc-use-internal-linkage)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Choose().target.run({reinterpret_cast<const char*>(data), size}, Choose().folder);
  return 0;
}

}  // namespace regatta
