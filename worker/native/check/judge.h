// What follows from a check's figures. No I/O.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "regatta/internal/check.pb.h"

namespace regatta {

// All that came of one checking trainer.
struct CheckRecord {
  // Those that ended, in order. A tuned one comes after the plain one that it is compared with.
  std::vector<internal::Trial> trials = {};
  // Why the trainer did not finish, if it did not, and the trial that it was in.
  std::optional<std::string> failure = {};
  std::optional<internal::Trial> unfinished = {};
  // That failure may not come again.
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

// On a CPU the tuned path is our own kernels, and training has no other.
Judgement Judge(const CheckRecord& record, const v1::Device& device);

// Empty if the figures of one of the record's trials are right.
std::string FaultIn(const internal::Trial& trial, const CheckRecord& record);
// "gpt2 in bf16".
std::string NameOf(const internal::Trial& trial);

}  // namespace regatta
