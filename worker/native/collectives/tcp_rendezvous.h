#pragma once

#include <memory>

#include "common/base/file.h"
#include "common/rpc/address.h"
#include "worker/native/collectives/transport.h"

namespace regatta {

// A rendezvous for `group` through c10d's TCPStore at `master`. Given a `listener`, this process
// serves it there. Rank 0 returns once all the others have come. A wait cannot be cancelled.
//
// Anyone who reaches the store can write to it. So every value is signed with `secret`, and none is
// believed without that.
absl::StatusOr<std::shared_ptr<Rendezvous>> OpenTcpRendezvous(const Address& master,
                                                              const Descriptor& listener,
                                                              const GroupOptions& group,
                                                              const std::string& secret);

}  // namespace regatta
