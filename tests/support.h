// What the C++ tests share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "common/base/file.h"
#include "common/base/random.h"
#include "common/job/job_file.h"

#define ASSERT_OK(status) ASSERT_EQ((status), absl::OkStatus())

namespace regatta {

inline absl::Status StatusOf(absl::Status status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// For a Status or a StatusOr.
template <typename Result>
testing::AssertionResult FailsWith(const Result& result, std::string_view text) {
  const absl::Status status = StatusOf(result);
  if (!status.ok() && absl::StrContains(status.message(), text)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "expected an error with '" << text << "', got " << status;
}

inline absl::Time At(double seconds) { return absl::UnixEpoch() + absl::Seconds(seconds); }

inline constexpr std::string_view kSmallestJob =
    R"({"model": {"mlp": {}}, "data": {"synthetic": {}}, "strategy": {"fedavg": {}}})";

inline v1::JobSpec JobWith(const std::vector<std::string>& settings) {
  return ParseJob(kSmallestJob, settings).value();
}

class TempFolder : public ScratchPath {
 public:
  TempFolder() : ScratchPath(Path(testing::TempDir()) / absl::StrCat("regatta-", UniqueNumber())) {
    EXPECT_EQ(MakeFolders(path()), absl::OkStatus());
  }

  Path operator/(const Path& name) const { return path() / name; }

  Path Write(const Path& name, std::string_view contents) const {
    EXPECT_EQ(MakeFolders((path() / name).parent_path()), absl::OkStatus());
    EXPECT_EQ(WriteWholeFile(path() / name, contents), absl::OkStatus());
    return path() / name;
  }
};

}  // namespace regatta
