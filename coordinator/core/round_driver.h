#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "regatta/v1/lighthouse.pb.h"

namespace regatta {

// Takes a job from one stored round to the next, for one kind of round. It gives members their
// tasks, and asks the job's Journal to store what comes of them. It does no I/O.
//
// Invariant: no work in flight outlasts Abandon, so a new generation begins from the disk alone.
class RoundDriver {
 public:
  // What the job knows at one moment.
  struct Moment {
    absl::Time now;
    // The term of the lighthouse's quorum.
    uint64_t term = 0;
    bool quorate = false;
    // Whether new work may begin: the job is quorate, and enough members have loaded their data.
    bool may_begin = false;
  };

  virtual ~RoundDriver() = default;

  // Whether `least` members are known to be in the job's current generation.
  virtual bool Quorate(const v1::Quorum& quorum, uint32_t least) const = 0;
  // Does whatever can be done now. Call it only while the journal is storing nothing. An error
  // fails the job.
  virtual absl::Status Advance(const Moment& moment) = 0;
  // Forgets the work in flight. The caller takes the members' tasks back.
  virtual void Abandon() = 0;
  // The job's phase, such as "training", or "loading" while no work has begun.
  virtual std::string_view Phase() const = 0;
  // The free bytes needed to store the next result, after the disk was found full. `refused_bytes`
  // is the size of the upload that did not fit, or zero if another write failed.
  virtual uint64_t RoomNeeded(uint64_t refused_bytes) const = 0;
};

}  // namespace regatta
