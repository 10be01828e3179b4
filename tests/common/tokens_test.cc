#include "common/security/tokens.h"

#include "absl/strings/str_cat.h"
#include "common/security/roles.h"
#include "tests/support.h"

namespace regatta {
namespace {

// The digest of "abc" is FIPS 180's first example.
std::string Digest() {
  return "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
}

TEST(Tokens, OneWorksUntilItsExpiryAndSurvivesRewriting) {
  const Grants typed = ParseGrants("# keys\r\n\r\n Worker\tgpu-*  " + Digest() +
                                   " 1970-01-01T01:01:00+01:00 # old\r\n")
                           .value();
  for (const Grants& grants : {typed, ParseGrants(FormatGrants(typed)).value()}) {
    const Grant grant = Identify(grants, "abc", At(59)).value();
    EXPECT_TRUE(grant.Covers("gpu-7"));
    EXPECT_FALSE(grant.Covers("gpu"));
    EXPECT_TRUE(FailsWith(Identify(grants, "abc", At(60)), "expired at 1970-01-01T00:01:00Z"));
    EXPECT_TRUE(FailsWith(Identify(grants, Digest(), At(0)), "not known"));
  }
}

TEST(Tokens, ABadLineIsNamedAndNotRepeated) {
  for (const std::string& line : {std::string("secret"), "secret a " + Digest(),
                                  "user secret* " + Digest(), std::string("user a secret"),
                                  "user a " + Digest() + " secret", "user secret " + Digest()}) {
    const absl::Status status =
        ParseGrants(absl::StrCat("viewer v ", Digest(), "\n", line)).status();
    EXPECT_TRUE(FailsWith(status, "line 2: "));
    EXPECT_FALSE(FailsWith(status, "secret"));
  }
}

TEST(Tokens, NobodyMayCallAnUnlistedMethodAndOnlyAWorkerCoversAnId) {
  for (const Role role : {Role::kWorker, Role::kUser, Role::kViewer}) {
    EXPECT_TRUE(FailsWith(CheckRole({role, "a"}, "/regatta.v1.HubService/New"), "no role"));
    EXPECT_EQ((Grant{role, "a"}.Covers("a")), role == Role::kWorker);
    EXPECT_FALSE((Grant{role, "a"}.Covers("ab")));
  }
}

}  // namespace
}  // namespace regatta
