// Loads that Python is too slow to make. A fault aborts the program.
#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "common/base/process.h"

namespace regatta {

// Sends one tensor to whoever fetches, as a coordinator does. It returns at a stop signal.
void RunTensorSource(const std::string& address, StopSignals& signals);
// The time to move 1 GiB from memory to memory over loopback: from that source, as a trainer
// receives it, and between two threads.
absl::Duration TimeTensorStream(const std::string& source);
absl::Duration TimePlainTcp();

// The time of one step of replicas that do nothing between two quorums, once all are in. They do
// not parse the answers, which real ones do on machines of their own.
absl::Duration TimeMeshSteps(const std::string& lighthouse, uint32_t replicas, uint32_t steps,
                             uint32_t meshes);
absl::Duration TimeTorchftSteps(const std::string& lighthouse, uint32_t replicas, uint32_t steps);

// Workers of a model of one value, which hand back what they fetch. It returns at a stop signal.
void RunLightWorkers(const std::string& coordinator, uint32_t count, StopSignals& signals);

}  // namespace regatta
