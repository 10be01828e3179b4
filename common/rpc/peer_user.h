#pragma once

#include <sys/types.h>

#include <optional>

#include "common/rpc/address.h"

namespace regatta {

// The user who has the `far` end of a TCP connection within this machine. Both addresses are
// numeric. Nothing if no process has that end open: the kernel lists a socket that its owner has
// closed as root's, and with no inode.
std::optional<uid_t> UserAt(const Address& far, const Address& near);

// Whether UserAt gives the user of this process.
bool IsOwnUser(const Address& far, const Address& near);

}  // namespace regatta
