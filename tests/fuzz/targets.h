// The parsers of our own, for libFuzzer and for the unit tests. Whatever the bytes, a target must
// return. It aborts if its parser accepts them and then breaks a promise.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/base/file.h"

namespace regatta {

struct FuzzTarget {
  std::string_view name;
  // Whether the parser accepted the bytes. Files go in `folder`.
  bool (*run)(std::string_view bytes, const Path& folder);
  // It accepts them all.
  std::vector<std::string> seeds;
};

std::vector<FuzzTarget> FuzzTargets();

}  // namespace regatta
