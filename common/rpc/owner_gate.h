#pragma once

#include <functional>
#include <thread>

#include "common/base/file.h"
#include "common/base/sync.h"
#include "common/rpc/address.h"

namespace regatta {

// A loopback port whose connections are sorted by the user at their other end.
class OwnerGate {
 public:
  // Is given a connection's descriptor to keep, and whether it is from this process's own user.
  using Take = std::function<void(int connection, bool own)>;

  // `listener` is listening. `take` is called on the gate's thread.
  OwnerGate(Descriptor listener, Take take);
  ~OwnerGate();

 private:
  void Run();

  Descriptor listener_;
  Take take_;
  Latch closing_;
  std::thread thread_;
};

}  // namespace regatta
