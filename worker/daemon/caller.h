#pragma once

#include <sys/types.h>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/base/file.h"
#include "regatta/internal/host.pb.h"

namespace regatta {

// The Python process that has started this worker, and does its training. The worker never signals
// it, and goes when it does.
class Caller {
 public:
  // Takes over an inherited socket, on which the caller has introduced itself.
  static absl::StatusOr<Caller> Meet(int descriptor);

  const internal::Introduction& introduction() const { return introduction_; }
  // It is readable only once the caller has gone.
  int descriptor() const { return socket_.get(); }

  // Its forks may hold its socket, so this looks at the process too.
  bool Gone() const;
  // For how long it has been stopped, as by SIGSTOP. Call it often.
  absl::Duration StoppedFor(absl::Time now);

 private:
  Descriptor socket_;
  pid_t pid_ = 0;
  internal::Introduction introduction_;
  absl::Time stopped_since_ = absl::InfiniteFuture();
};

// The process that made a socket pair. Zero if the descriptor is no socket.
pid_t MakerOf(int socket);

}  // namespace regatta
