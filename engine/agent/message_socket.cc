#include "engine/agent/message_socket.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>

namespace regatta {

void MessageSocket::Send(const google::protobuf::MessageLite& message) {
  const auto length = static_cast<uint32_t>(message.ByteSizeLong());
  outgoing_.append(reinterpret_cast<const char*>(&length), sizeof length);
  outgoing_ += message.SerializeAsString();
  Flush();
}

void MessageSocket::Flush() {
  const ssize_t sent =
      send(fd_.get(), outgoing_.data(), outgoing_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) outgoing_.erase(0, sent);
}

bool MessageSocket::Pump() {
  if (congested()) Flush();
  std::array<char, 4096> buffer{};
  ssize_t got = 0;
  while ((got = recv(fd_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT)) > 0) {
    incoming_.append(buffer.data(), got);
  }
  return got < 0 && (errno == EAGAIN || errno == EINTR);
}

bool MessageSocket::Receive(google::protobuf::MessageLite& message) {
  uint32_t length = 0;
  if (incoming_.size() < sizeof length) return false;
  std::memcpy(&length, incoming_.data(), sizeof length);
  if (incoming_.size() < sizeof length + length) return false;
  const bool parsed =
      message.ParseFromString(std::string_view(incoming_).substr(sizeof length, length));
  incoming_.erase(0, sizeof length + length);
  return parsed;
}

}  // namespace regatta
