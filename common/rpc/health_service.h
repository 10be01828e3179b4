#pragma once

#include <memory>

namespace grpc {
class Service;
}

namespace regatta {

// grpc.health.v1.Health for the server as a whole, which is serving for as long as it answers.
std::shared_ptr<grpc::Service> MakeHealthService();

}  // namespace regatta
