#include "worker/native/huggingface/retries.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/random.h"

namespace regatta {
namespace {

// As in huggingface_hub.
constexpr int kMostRetries = 5;
// A hub that has never answered is more often a wrong address, or a machine without a network.
constexpr int kMostRetriesUnanswered = 2;
// The hub counts requests in windows of five minutes.
constexpr absl::Duration kLongestAskedWait = absl::Minutes(10);
constexpr absl::Duration kTickPeriod = absl::Milliseconds(200);

// The header RateLimit reads "resolvers";r=0;t=55 when no requests remain for the next 55 s.
absl::Duration UntilLimitEnds(const HttpReply& reply) {
  const auto header = reply.headers.find("ratelimit");
  if (reply.code != 429 || header == reply.headers.end()) return absl::ZeroDuration();
  const std::string limits = absl::StrReplaceAll(header->second, {{" ", ""}});
  uint32_t longest = 0;
  for (const std::string_view limit : absl::StrSplit(limits, ',')) {
    bool spent = false;
    uint32_t seconds = 0;
    for (std::string_view part : absl::StrSplit(limit, ';')) {
      spent = spent || part == "r=0";
      if (absl::ConsumePrefix(&part, "t=") && !absl::SimpleAtoi(part, &seconds)) seconds = 0;
    }
    if (spent) longest = std::max(longest, seconds);
  }
  return absl::Seconds(longest);
}

}  // namespace

bool IsPassingRefusal(int64_t code) { return code >= 500 || code == 408 || code == 429; }

bool Retries::Await(const absl::StatusOr<HttpReply>& outcome) {
  answered_ = answered_ || outcome.ok();
  const bool passing =
      outcome.ok() ? IsPassingRefusal(outcome->code) : absl::IsUnavailable(outcome.status());
  if (!wanted_ || !passing) return false;
  if (++failures_ > (answered_ ? kMostRetries : kMostRetriesUnanswered)) return false;
  const absl::Duration asked = outcome.ok()
                                   ? std::max(outcome->retry_after, UntilLimitEnds(*outcome))
                                   : absl::ZeroDuration();
  if (asked > kLongestAskedWait) return false;
  const absl::Duration pause = std::max(asked, backoff_.Next());
  LogWarning("asking the hub again in ", absl::FormatDuration(pause), ": ",
             outcome.ok() ? absl::StrCat("it answered HTTP ", outcome->code)
                          : std::string(outcome.status().message()));
  // Workers that were turned away together should not come back together.
  const absl::Time end = MonotonicNow() + pause + absl::Milliseconds(UniqueNumber() % 250);
  while (MonotonicNow() < end) {
    tick_();
    absl::SleepFor(std::min(kTickPeriod, end - MonotonicNow()));
  }
  return true;
}

void Retries::NoteProgress() {
  answered_ = true;
  failures_ = 0;
  backoff_.Reset();
}

}  // namespace regatta
