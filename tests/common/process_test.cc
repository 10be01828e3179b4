#include "common/base/process.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <pthread.h>

#include <atomic>
#include <csignal>

namespace regatta {
namespace {

// Starts a child that is stopped before it has become its program.
absl::StatusOr<std::unique_ptr<Child>> StartFrozen(const std::string& program) {
  // A fork handler cannot be removed, so it is switched off instead.
  static std::atomic<bool> freezing = false;
  static const int kRegistered = pthread_atfork(nullptr, nullptr, [] {
    if (freezing) raise(SIGSTOP);
  });
  EXPECT_EQ(kRegistered, 0);
  freezing = true;
  absl::StatusOr<std::unique_ptr<Child>> child = Child::Start({.command = {program}});
  freezing = false;
  return child;
}

TEST(Child, AMissingProgramIsAnErrorThatNamesIt) {
  EXPECT_THAT(Child::Start({.command = {"/no/such/program"}}).status().message(),
              testing::HasSubstr("/no/such/program"));
}

TEST(Child, OneThatFreezesBeforeItsProgramStartsDoesNotHoldItsParent) {
  const std::unique_ptr<Child> child = StartFrozen("true").value();
  EXPECT_EQ(StateOfProcess(child->pid()), 'T');
  child->Signal(SIGCONT);
  EXPECT_EQ(child->Await(absl::Minutes(1)), 0);
}

TEST(Child, AMissingProgramThatIsFoundOutLateEndsTheChild) {
  const std::unique_ptr<Child> child = StartFrozen("/no/such/program").value();
  child->Signal(SIGCONT);
  EXPECT_NE(child->Await(absl::Minutes(1)).value_or(0), 0);
}

}  // namespace
}  // namespace regatta
