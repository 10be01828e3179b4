#pragma once

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "common/base/file.h"
#include "common/rpc/address.h"
#include "worker/mesh/rendezvous.h"

namespace regatta {

// A rendezvous through c10d's TCPStore at `master`, with keys under `prefix`. Given a `listener`,
// this process serves it there. A wait cannot be cancelled.
absl::StatusOr<std::shared_ptr<Rendezvous>> OpenTcpRendezvous(const Address& master,
                                                              const Descriptor& listener,
                                                              std::string prefix,
                                                              absl::Duration timeout);

}  // namespace regatta
