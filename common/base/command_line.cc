#include "common/base/command_line.h"

#include <CLI/CLI.hpp>

#include <csignal>
#include <iostream>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/base/log.h"
#include "common/base/text.h"

namespace regatta {
namespace {

class OptionMaker {
 public:
  OptionMaker(CLI::App& app, const std::string& name, const std::string& help)
      : app_(app), name_(name), help_(help) {}

  CLI::Option* operator()(bool* target) const { return app_.add_flag(name_, *target, help_); }

  CLI::Option* operator()(std::vector<std::string>* target) const {
    return app_.add_option(name_, *target, help_)->allow_extra_args(false);
  }

  CLI::Option* operator()(std::optional<uint32_t>* target) const {
    return app_.add_option(name_, *target, help_);
  }

  CLI::Option* operator()(absl::Duration* target) const {
    const auto parse = [target, name = name_](const std::string& text) {
      if (!absl::ParseDuration(text, target) || *target < absl::ZeroDuration()) {
        throw CLI::ValidationError(name, Quoted(text) + " is not a duration such as 30s or 10m");
      }
    };
    CLI::Option* option = app_.add_option_function<std::string>(name_, parse, help_);
    if (*target != absl::InfiniteDuration()) option->default_str(absl::FormatDuration(*target));
    return option->type_name("DURATION");
  }

  template <typename T>
  CLI::Option* operator()(T* target) const {
    return app_.add_option(name_, *target, help_)->capture_default_str();
  }

 private:
  CLI::App& app_;
  const std::string& name_;
  const std::string& help_;
};

}  // namespace

int ExitCode(const absl::Status& status) {
  if (status.ok()) return kExitDone;
  if (LogsJson()) {
    WriteLog(Severity::kError, status.message());
  } else {
    std::cerr << "error: " << Printable(status.message(), 4000) << '\n';
  }
  return absl::IsInvalidArgument(status) ? kExitUsage : kExitFailed;
}

struct Command::Shared {
  CLI::App root;
  std::map<std::string, std::function<int()>> actions;
  std::string log_format = "text";
};

Command::Command(const std::string& name, const std::string& description,
                 const std::string& examples)
    : shared_(std::make_shared<Shared>()), app_(&shared_->root) {
  app_->name(name)->description(description)->footer("Examples:\n" + examples);
  app_->get_formatter()->enable_footer_formatting(false);
  app_->set_version_flag("--version", name + " " REGATTA_VERSION);
}

Command Command::Subcommand(const std::string& name, const std::string& description,
                            std::function<int()> action) {
  shared_->actions[name] = std::move(action);
  app_->require_subcommand(1);
  return {shared_, app_->add_subcommand(name, description)->footer("")};
}

Command& Command::Add(const std::string& name, Target target, const std::string& help) {
  std::visit(OptionMaker(*app_, name, help), target)->required(!name.starts_with("--"));
  return *this;
}

Command& Command::AddSetting(const std::string& name, Target target, const std::string& help) {
  const std::string variable =
      "REGATTA_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name.substr(2), {{"-", "_"}}));
  std::visit(OptionMaker(*app_, name, help), target)->envname(variable);
  return *this;
}

Command& Command::AddLogFormat() {
  return AddSetting("--log-format", &shared_->log_format, "text or json");
}

int Command::Run(int argc, char** argv, const std::function<int()>& action) {
  // A write past `ulimit -f` then fails with a message. Trainers inherit this.
  std::signal(SIGXFSZ, SIG_IGN);
  const auto& actions = shared_->actions;
  if (!actions.empty() && argc > 1 && argv[1][0] != '-' && !actions.contains(argv[1])) {
    std::vector<std::string> names;
    names.reserve(actions.size());
    for (const auto& [name, unused] : actions) names.push_back(name);
    return ExitCode(absl::InvalidArgumentError("there is no command " + Quoted(argv[1]) + ". " +
                                               SuggestChoice(argv[1], names)));
  }
  try {
    app_->parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app_->exit(error) == 0 ? kExitDone : kExitUsage;
  }
  if (const std::string& format = shared_->log_format; format != "text" && format != "json") {
    return ExitCode(absl::InvalidArgumentError("--log-format must be text or json, not " +
                                               Quoted(format) + "."));
  }
  SetLogJson(shared_->log_format == "json");
  const std::vector<CLI::App*> chosen = app_->get_subcommands();
  return chosen.empty() ? action() : actions.at(chosen[0]->get_name())();
}

}  // namespace regatta
