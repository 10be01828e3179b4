#include "worker/native/check/judge.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace regatta {
namespace {

using internal::Difference;
using internal::Trial;

constexpr std::string_view kCheckAgain =
    "To measure again, run `worker check` with this worker's user and --cache-dir, and restart it.";

// Limits on a Difference.
struct Tolerance {
  double loss;
  double gradient;
};

// A ReLU's input near zero may be rounded to the other side, which changes a whole term of the
// gradients. This is how much a few such changes may matter in float32.
double OfRelus(const Trial& trial) {
  return trial.model() == "gpt2" || trial.model() == "llama" ? 0.005 : 0.05;
}

// How far rounding alone may take the plain path from the reference. The limits are wide, since a
// card beyond them is refused.
Tolerance OfRounding(const Trial& trial) {
  if (trial.precision() == "fp32") return {1e-3, 3 * OfRelus(trial)};
  return {0.03, trial.model() == "resnet50" ? 0.45 : 0.3};
}

// The tolerance for a tuned trial, given its plain twin. The tuned path rounds in other places than
// the plain one, and about as much. So it may be twice as far off as the plain path is from the
// reference, and a little more.
Tolerance Beside(const Trial& plain) {
  if (plain.dropout()) return OfRounding(plain);
  return {(plain.precision() == "fp32" ? 1e-3 : 5e-3) + 2 * plain.from_reference().loss(),
          OfRelus(plain) + 2 * plain.from_reference().gradient()};
}

// Describes how the difference exceeds the tolerance. Empty if it does not. A NaN always exceeds
// it.
std::string Excess(const Difference& difference, const Tolerance& tolerance,
                   std::string_view baseline) {
  const auto described = [&](std::string_view what, double found, double allowed) {
    return absl::StrFormat("%s is %.3g%% away from %s, where %.2g%% is allowed", what, 100 * found,
                           baseline, 100 * allowed);
  };
  if (!(difference.gradient() <= tolerance.gradient))
    return described(difference.parameter(), difference.gradient(), tolerance.gradient);
  if (!(difference.loss() <= tolerance.loss))
    return described("the loss", difference.loss(), tolerance.loss);
  return "";
}

const Trial* PlainTwin(const CheckRecord& record, const Trial& tuned) {
  const auto twin = std::ranges::find_if(record.trials, [&](const Trial& trial) {
    return !trial.tuned() && NameOf(trial) == NameOf(tuned);
  });
  return twin == record.trials.end() ? nullptr : &*twin;
}

// Describes the first wrong result of the tuned or the plain path. Empty if there is none.
std::string WrongResultOf(const CheckRecord& record, bool tuned) {
  for (const Trial& trial : record.trials) {
    const std::string fault = trial.tuned() == tuned ? FaultIn(trial, record) : "";
    if (!fault.empty()) return absl::StrCat("is wrong for ", NameOf(trial), ": ", fault);
  }
  return "";
}

// Like WrongResultOf, or else describes the failure that ended the check in that path.
std::string FaultOfPath(const CheckRecord& record, bool tuned) {
  if (std::string wrong = WrongResultOf(record, tuned); !wrong.empty()) return wrong;
  if (!record.failure || (record.unfinished && record.unfinished->tuned()) != tuned) return "";
  return absl::StrCat("failed", record.unfinished ? " for " + NameOf(*record.unfinished) : "", ": ",
                      *record.failure);
}

internal::TuningVerdict VerdictBySpeed(const CheckRecord& record) {
  internal::TuningVerdict verdict;
  std::vector<std::string> slower;
  for (const Trial& trial : record.trials) {
    if (!trial.tuned() || !trial.has_samples_per_second()) continue;
    if (trial.samples_per_second() > PlainTwin(record, trial)->samples_per_second()) {
      verdict.add_tuned_models(trial.model());
    } else {
      slower.push_back(trial.model());
    }
  }
  if (!slower.empty()) {
    verdict.set_plain_reason(absl::StrCat(verdict.tuned_models().empty() ? "" : "only ", "for ",
                                          absl::StrJoin(slower, ", "),
                                          ", where the tuned path was not faster. ", kCheckAgain));
  }
  return verdict;
}

}  // namespace

std::string NameOf(const Trial& trial) {
  return absl::StrCat(trial.model(), trial.dropout() ? " with dropout" : "", " in ",
                      trial.precision());
}

std::string FaultIn(const Trial& trial, const CheckRecord& record) {
  constexpr std::string_view kReference = "float32 on the CPU";
  if (!trial.tuned()) return Excess(trial.from_reference(), OfRounding(trial), kReference);
  const Trial* plain = PlainTwin(record, trial);
  if (plain == nullptr) return "there is no plain trial to compare it with";
  const std::string fault = Excess(trial.from_plain(), Beside(*plain), "the plain path");
  return fault.empty() ? Excess(trial.from_reference(), Beside(*plain), kReference) : fault;
}

Judgement Judge(const CheckRecord& record, const v1::Device& device) {
  const bool gpu = device.kind() == "cuda";
  const std::string plain = FaultOfPath(record, /*tuned=*/false);
  const std::string tuned = FaultOfPath(record, /*tuned=*/true);
  Judgement judgement{.lasting = !record.passing};
  if (record.failure && record.passing && WrongResultOf(record, /*tuned=*/false).empty()) {
    const std::string reason =
        absl::StrCat("the check could not finish: ", *record.failure, ". Free some memory",
                     gpu ? " on the GPU and the host" : "", ", and ");
    judgement.tuned_path = absl::FailedPreconditionError(reason + "run it again.");
    judgement.verdict.set_plain_reason(reason + "restart the worker.");
  } else if (!plain.empty()) {
    judgement.device = absl::FailedPreconditionError(
        absl::StrCat("training on ", device.name(), " ", plain, ". ",
                     gpu ? "Check the card and its driver with nvidia-smi -q and dmesg, or train "
                           "on the CPU with --device cpu."
                         : "Install Regatta again, and check the machine's memory."));
  } else if (!tuned.empty() && !gpu) {
    judgement.device = absl::FailedPreconditionError(
        absl::StrCat("Regatta's CPU code ", tuned,
                     ". Do not train on this machine, and report this with its processor's name."));
  } else if (!tuned.empty()) {
    judgement.verdict.set_plain_reason(absl::StrCat(
        "the tuned path ", tuned,
        ". Jobs take the plain path here, which is right but slower. Report this with the card and "
        "the driver. After an upgrade of either the driver or Regatta, it is checked again."));
    judgement.tuned_path = absl::FailedPreconditionError(judgement.verdict.plain_reason());
  } else {
    judgement.verdict = VerdictBySpeed(record);
  }
  return judgement;
}

}  // namespace regatta
