#pragma once

#include <string>

#include "common/base/file.h"
#include "google/protobuf/message_lite.h"

namespace regatta {

// The descriptor on which a trainer finds its daemon.
inline constexpr int kTrainerSocket = 3;
// The descriptor on which a script's host finds the process that started the daemon, if that
// process is the script.
inline constexpr int kCallerSocket = 4;

// Length-prefixed messages over a stream socket. It never blocks, so a frozen peer cannot hang its
// owner. Not thread-safe.
class MessageSocket {
 public:
  explicit MessageSocket(Descriptor fd) : fd_(std::move(fd)) {}

  void Send(const google::protobuf::MessageLite& message);
  // Sends and receives what it can. False once the peer has gone.
  bool Pump();
  // Takes the next whole message, if there is one.
  bool Receive(google::protobuf::MessageLite& message);

  // Whether earlier messages still wait for the peer to read them.
  bool congested() const { return !outgoing_.empty(); }
  int descriptor() const { return fd_.get(); }

 private:
  void Flush();

  Descriptor fd_;
  std::string incoming_;
  std::string outgoing_;
};

}  // namespace regatta
