#pragma once

#include <memory>

#include "common/base/file.h"
#include "common/rpc/address.h"
#include "engine/fixed/signed_rendezvous.h"

namespace regatta {

// Connects to c10d's TCPStore at `master`. Given a `listener`, this process also serves the store
// on that socket.
absl::StatusOr<std::unique_ptr<LaunchStore>> OpenTcpStore(const Address& master,
                                                          const Descriptor& listener,
                                                          absl::Duration timeout);

}  // namespace regatta
