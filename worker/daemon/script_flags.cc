#include "worker/daemon/script_flags.h"

#include <sys/mman.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/traits.h"
#include "worker/daemon/device.h"

namespace regatta {
namespace {

// PyTorch may take long to load from a cold disk.
constexpr absl::Duration kProbePatience = absl::Minutes(5);

// Loading PyTorch takes seconds, so this check spares that time on a machine without a GPU driver.
bool MayHaveGpu() {
  return Exists("/dev/nvidiactl") || Exists("/dev/dxg") || Exists("/dev/kfd") ||
         DriverLibrary(DriverLibrary::kCuda).opened();
}

absl::StatusOr<v1::Device> AskPyTorch(const std::string& python, const std::string& wanted,
                                      uint32_t local_rank) {
  if (wanted == "cpu" || (wanted == "auto" && !MayHaveGpu())) return ProbeCpu();
  const Descriptor answer(memfd_create("device", MFD_CLOEXEC));
  ASSIGN_OR_RETURN(const std::unique_ptr<Child> probe,
                   Child::Start({.command = {python, "-m", "regatta._loop.probe", wanted,
                                             absl::StrCat(local_rank)},
                                 .descriptors = {{answer.get(), 3}}}));
  v1::Device device;
  if (probe->Await(kProbePatience) == 0 && lseek(answer.get(), 0, SEEK_SET) == 0 &&
      device.ParseFromFileDescriptor(answer.get())) {
    return device.kind() == "cuda" ? device : ProbeCpu();
  }
  return absl::FailedPreconditionError(absl::StrCat(
      python, " could not tell which device its PyTorch has, for the reason above. Mend that, ",
      "name another interpreter with --python, or use --device cpu."));
}

}  // namespace

void ScriptFlags::AddTo(Command& command) {
  command
      .AddSetting(
          "--allow-scripts", &allow_scripts,
          "Run jobs' Python scripts, Flower apps and Hugging Face models, with all your rights")
      .AddSetting("--script", &scripts,
                  "NAME=FILE: run this script for jobs that name it; may be repeated")
      .AddSetting("--python", &python, "The interpreter for scripts")
      .Add("--script-dir", &script_dir, "For `run`: where the job's script and files lie already")
      .Add("--caller", &caller, "For the Python package: the socket of the process that trains");
}

absl::Status ScriptFlags::ApplyTo(const std::string& device, uint32_t local_rank,
                                  internal::TrainerConfig& config, v1::WorkerInfo& self) const {
  for (const std::string& script : scripts) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(script, absl::MaxSplits('=', 1));
    const auto& [name, file] = parts;
    std::error_code absent;
    if (!CheckId(name).ok() || !std::filesystem::is_regular_file(file, absent) ||
        config.scripts().contains(name)) {
      return absl::InvalidArgumentError(
          absl::StrCat("--script: ", Quoted(script), " is not NAME=FILE, with a file that exists ",
                       "and a name of its own, such as clinic=train.py."));
    }
    (*config.mutable_scripts())[name] = std::filesystem::absolute(file);
    self.add_capabilities("script:" + name);
  }
  if (!any()) return absl::OkStatus();
  for (const std::string& capability : KnownCapabilities()) {
    if (allow_scripts && IsScriptCapability(capability)) self.add_capabilities(capability);
  }
  // Scripts start in other working folders, so a relative path to the interpreter is made absolute.
  const Path interpreter = python;
  config.set_python(interpreter.has_parent_path() ? std::filesystem::absolute(interpreter)
                                                  : interpreter);
  config.set_allow_scripts(allow_scripts);
  config.set_script_dir(script_dir);
  ASSIGN_OR_RETURN(*config.mutable_script_device(), AskPyTorch(python, device, local_rank));
  *self.mutable_script_device() = config.script_device();
  return absl::OkStatus();
}

}  // namespace regatta
