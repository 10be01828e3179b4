#include <iostream>

#include "bench/native/loads.h"
#include "common/base/command_line.h"
#include "common/base/log.h"
#include "common/base/process.h"
#include "common/rpc/client.h"

namespace regatta {
namespace {

int Print(absl::Duration time) {
  std::cout << absl::ToDoubleSeconds(time) << '\n';
  return kExitDone;
}

int Main(int argc, char** argv) {
  StopSignals signals;
  PrepareGrpc();
  SetLogThreshold(Severity::kError);
  std::string address;
  std::optional<uint32_t> count;
  std::optional<uint32_t> steps;
  std::optional<uint32_t> meshes;
  Command root("load", "Makes load for the benchmarks, and prints seconds.", "  load tcp");
  const auto send = [&] {
    RunTensorSource(address, signals);
    return kExitDone;
  };
  root.Subcommand("source", "The sender of a tensor", send)
      .Add("ADDRESS", &address, "To listen on");
  root.Subcommand("stream", "One tensor stream", [&] { return Print(TimeTensorStream(address)); })
      .Add("ADDRESS", &address, "The source");
  root.Subcommand("tcp", "The same bytes over plain TCP", [] { return Print(TimePlainTcp()); });
  const auto quorums = [&](const char* protocol, std::function<int()> run) -> Command {
    return root.Subcommand(protocol, "Steady quorums", std::move(run))
        .Add("ADDRESS", &address, "The lighthouse")
        .Add("COUNT", &count, "Replicas")
        .Add("STEPS", &steps, "To time");
  };
  quorums("mesh", [&] {
    return Print(TimeMeshSteps(address, count.value_or(1), steps.value_or(1), meshes.value_or(1)));
  }).Add("--meshes", &meshes, "Among which the replicas are divided");
  quorums("torchft",
          [&] { return Print(TimeTorchftSteps(address, count.value_or(1), steps.value_or(1))); });
  const auto serve = [&] {
    RunLightWorkers(address, count.value_or(1), signals);
    return kExitDone;
  };
  root.Subcommand("workers", "Light workers", serve)
      .Add("ADDRESS", &address, "The coordinator")
      .Add("COUNT", &count, "Workers");
  return root.Run(argc, argv);
}

}  // namespace
}  // namespace regatta

int main(int argc, char** argv) { regatta::FlushAndExit(regatta::Main(argc, argv)); }
