// Tells a peer that cannot be reached from one that is slow, which a collective cannot do.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/rpc/address.h"

namespace regatta {

// A port that accepts connections and closes them.
class ProbePort {
 public:
  // Listens on `host`, or if that is empty on the address from which `lighthouse` is reached.
  // FailedPrecondition if this machine has no such address.
  static absl::StatusOr<std::unique_ptr<ProbePort>> Open(const std::string& host,
                                                         const std::string& lighthouse);
  ~ProbePort();

  // Numeric.
  const Address& address() const { return address_; }

 private:
  ProbePort(Descriptor socket, Address address);

  Descriptor socket_;
  Address address_;
  std::thread thread_;
};

// The indices of the ports that refuse a connection or ignore it for two seconds. An error from
// `keep_waiting`, which is called every few milliseconds, ends the probe.
absl::StatusOr<std::vector<size_t>> FindUnreachable(
    const std::vector<std::string>& addresses, const std::function<absl::Status()>& keep_waiting);

}  // namespace regatta
