#pragma once

#include <sys/types.h>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/base/file.h"
#include "regatta/internal/host.pb.h"

namespace regatta {

// The Python process that started this worker, and that does the training. The worker never signals
// that process, and exits when the process ends.
class Caller {
 public:
  // Takes over an inherited socket, on which the caller has introduced itself.
  static absl::StatusOr<Caller> Meet(int descriptor);

  const internal::Introduction& introduction() const { return introduction_; }
  // The caller's socket, which becomes readable only once the caller has gone.
  int descriptor() const { return socket_.get(); }

  // Whether the caller has ended. Its forked children may keep its socket open, so this checks the
  // process too.
  bool Gone() const;
  // How long the caller has been stopped, as by SIGSTOP. Call this often, since it samples the
  // state.
  absl::Duration StoppedFor(absl::Time now);

 private:
  Descriptor socket_;
  pid_t pid_ = 0;
  internal::Introduction introduction_;
  absl::Time stopped_since_ = absl::InfiniteFuture();
};

// The process that made the socket pair to which `socket` belongs. Zero if the descriptor is not a
// socket.
pid_t MakerOf(int socket);

}  // namespace regatta
