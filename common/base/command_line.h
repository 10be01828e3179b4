// Command lines, over CLI11. Its header is slow to compile, so only one source file includes it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace CLI {  // NOLINT(readability-identifier-naming): CLI11's name.
class App;
}

namespace regatta {

inline constexpr int kExitDone = 0;
inline constexpr int kExitFailed = 1;
inline constexpr int kExitUsage = 2;
// The job is checkpointed, and the same command goes on with it.
inline constexpr int kExitRequeue = 75;

// Prints a failure on stderr, and gives its exit code: InvalidArgument is bad usage.
int ExitCode(const absl::Status& status);

// A program, or one of its subcommands.
class Command {
 public:
  using Target = std::variant<bool*, std::string*, double*, absl::Duration*,
                              std::optional<uint32_t>*, std::vector<std::string>*>;

  Command(const std::string& name, const std::string& description, const std::string& examples);

  // The result lives as long as this command.
  Command Subcommand(const std::string& name, const std::string& description,
                     std::function<int()> action);

  // "--name" is an option, whose default is the target's value. Any other name is a required
  // argument.
  Command& Add(const std::string& name, Target target, const std::string& help);
  // An option that a variable can set too: REGATTA_STATE_DIR for --state-dir.
  Command& AddSetting(const std::string& name, Target target, const std::string& help);

  // --log-format, for a daemon.
  Command& AddLogFormat();

  // Parses, and runs the chosen subcommand's action, or else `action`. Gives the exit code.
  int Run(int argc, char** argv, const std::function<int()>& action = nullptr);

 private:
  struct Shared;
  Command(std::shared_ptr<Shared> shared, CLI::App* app) : shared_(std::move(shared)), app_(app) {}

  std::shared_ptr<Shared> shared_;
  CLI::App* app_;
};

}  // namespace regatta
