#include "worker/native/check/proof.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/process.h"
#include "common/base/random.h"
#include "common/base/sha256.h"
#include "common/base/status_macros.h"
#include "worker/daemon/trainer_child.h"

namespace regatta {
namespace {

constexpr size_t kMaxListBytes = 1 << 20;
constexpr absl::Duration kLockPoll = absl::Milliseconds(100);

// The trainer and every library that it would load, each with its size and time. The dynamic
// loader lists them, as it does for ldd.
absl::StatusOr<std::string> DescribeBuild() {
  const Descriptor list(memfd_create("libraries", MFD_CLOEXEC));
  std::vector<std::string> environment = TrainerLibraryEnvironment();
  environment.emplace_back("LD_TRACE_LOADED_OBJECTS=1");
  ASSIGN_OR_RETURN(const std::unique_ptr<Child> loader,
                   Child::Start({.command = {TrainerProgram()},
                                 .environment = environment,
                                 .descriptors = {{list.get(), STDOUT_FILENO}}}));
  loader->Await(absl::Minutes(1));
  ASSIGN_OR_RETURN(const std::string lines,
                   ReadWholeFile(absl::StrCat("/proc/self/fd/", list.get()), kMaxListBytes));
  std::vector<std::string> files = {TrainerProgram()};
  // A line looks like "libc10.so => /opt/regatta/lib/libc10.so (0x7f...)".
  for (const std::string_view line : absl::StrSplit(lines, '\n')) {
    const size_t begin = line.find('/');
    if (begin != std::string_view::npos)
      files.emplace_back(line.substr(begin, line.rfind(" (") - begin));
  }
  std::string description;
  for (const std::string& file : files) {
    struct stat facts{};
    stat(file.c_str(), &facts);
    absl::StrAppend(&description, file, " ", facts.st_size, " ", facts.st_mtim.tv_sec, ".",
                    facts.st_mtim.tv_nsec, "\n");
  }
  return description;
}

// One device's verdict in the cache. While this object lives, no other process checks that device,
// as each would spoil the other's timings. Where the cache cannot be written, nothing is locked or
// kept.
class VerdictFile {
 public:
  static absl::StatusOr<VerdictFile> Open(const internal::TrainerConfig& config,
                                          const std::function<bool()>& interrupted) {
    const v1::Device& device = config.device();
    const Path folder = Path(config.cache_dir()) / "gpus";
    ASSIGN_OR_RETURN(const std::string build, DescribeBuild());
    const std::string key =
        Sha256Hex(absl::StrCat(device.name(), "\n", device.driver(), "\n", build));
    VerdictFile file;
    file.path_ = folder / absl::StrCat(device.uuid(), "-", key.substr(0, 16));
    file.folder_made_ = MakeFolders(folder);
    while (true) {
      file.lock_ = File::OpenLocked(folder / (device.uuid() + ".lock"), /*wait=*/false);
      if (!absl::IsFailedPrecondition(file.lock_.status())) return file;
      if (interrupted()) return absl::CancelledError("interrupted.");
      absl::SleepFor(kLockPoll);
    }
  }

  std::optional<internal::TuningVerdict> Read() const {
    const absl::StatusOr<std::string> bytes = ReadWholeFile(path_, kMaxListBytes);
    internal::TuningVerdict verdict;
    if (!bytes.ok() || bytes->size() < kDigestBytes ||
        *bytes != Sealed(bytes->substr(kDigestBytes)) ||
        !verdict.ParseFromString(bytes->substr(kDigestBytes))) {
      return std::nullopt;
    }
    return verdict;
  }

  void Keep(const Judgement& judgement) const {
    if (!judgement.lasting) return;
    // A device that cannot train is checked at each start, as it may have been mended.
    if (!judgement.device.ok()) return Discard(path_);
    const ScratchPath fresh(absl::StrCat(path_.string(), ".", absl::Hex(UniqueNumber())));
    absl::Status kept = folder_made_;
    if (kept.ok())
      kept = WriteWholeFile(fresh.path(), Sealed(judgement.verdict.SerializeAsString()));
    if (kept.ok()) kept = Publish(fresh.path(), path_);
    if (!kept.ok()) {
      LogWarning("the GPU will be checked at each start, unless --cache-dir can be written: ",
                 kept.message());
    }
  }

 private:
  static constexpr size_t kDigestBytes = 64;
  // A damaged file could still parse, so a digest of the contents is stored before them.
  static std::string Sealed(const std::string& contents) { return Sha256Hex(contents) + contents; }

  Path path_;
  absl::Status folder_made_;
  absl::StatusOr<File> lock_;
};

absl::StatusOr<Judgement> CheckAndJudge(const internal::TrainerConfig& config,
                                        const CheckWatchers& watchers) {
  internal::CheckOrder order;
  *order.mutable_config() = config;
  ASSIGN_OR_RETURN(const CheckRecord record, RunChecker(order, watchers));
  return Judge(record, config.device());
}

}  // namespace

absl::StatusOr<v1::Device> ProveDevice(const internal::TrainerConfig& config,
                                       const std::function<bool()>& interrupted) {
  v1::Device device = config.device();
  if (device.kind() != "cuda" || !device.plain_reason().empty()) return device;
  ASSIGN_OR_RETURN(const VerdictFile file, VerdictFile::Open(config, interrupted));
  std::optional<internal::TuningVerdict> verdict = file.Read();
  if (!verdict) {
    LogInfo("checking ", device.name(), ", once for this driver and build");
    ASSIGN_OR_RETURN(const Judgement judgement,
                     CheckAndJudge(config, {.interrupted = interrupted}));
    file.Keep(judgement);
    RETURN_IF_ERROR(judgement.device);
    verdict = judgement.verdict;
  }
  *device.mutable_tuned_models() = verdict->tuned_models();
  device.set_plain_reason(verdict->plain_reason());
  if (!device.plain_reason().empty()) {
    WriteLog(device.tuned_models().empty() ? Severity::kWarning : Severity::kInfo,
             "the plain GPU path: " + device.plain_reason());
  }
  return device;
}

absl::StatusOr<Judgement> CheckAfresh(const internal::TrainerConfig& config,
                                      const CheckWatchers& watchers) {
  if (config.device().kind() != "cuda") return CheckAndJudge(config, watchers);
  ASSIGN_OR_RETURN(const VerdictFile file, VerdictFile::Open(config, watchers.interrupted));
  ASSIGN_OR_RETURN(Judgement judgement, CheckAndJudge(config, watchers));
  file.Keep(judgement);
  return judgement;
}

}  // namespace regatta
