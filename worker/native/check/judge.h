// Judges the results of a device's check, without I/O. A check trains a few steps of each model on
// the plain path (ATen alone) and on the tuned path (our kernels and CUDA graphs). Each such run is
// a trial.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "regatta/internal/check.pb.h"

namespace regatta {

// Everything that one run of the checking trainer produced.
struct CheckRecord {
  // The trials that ended, in order. A tuned trial comes after the plain one that it is compared
  // with.
  std::vector<internal::Trial> trials = {};
  // Why the trainer did not finish, if it did not, and the trial that it was in.
  std::optional<std::string> failure = {};
  std::optional<internal::Trial> unfinished = {};
  // Whether that failure is temporary, and so may not come again.
  bool passing = false;
};

struct Judgement {
  // Why the device cannot train at all, with the remedy.
  absl::Status device = {};
  // Why the tuned path is wrong or did not run. Being slower is no fault.
  absl::Status tuned_path = {};
  internal::TuningVerdict verdict = {};
  // Whether the verdict would be the same another time.
  bool lasting = true;
};

// On a CPU the tuned path is our own kernels. Training there has no other path, so a fault in them
// rules the device out.
Judgement Judge(const CheckRecord& record, const v1::Device& device);

// Says what is wrong with the figures of one of the record's trials. Empty if they are right.
std::string FaultIn(const internal::Trial& trial, const CheckRecord& record);
// Returns a name such as "gpt2 in bf16".
std::string NameOf(const internal::Trial& trial);

}  // namespace regatta
