#include "worker/launch/place.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "tests/support.h"
#include "worker/launch/slurm_lists.h"

namespace regatta {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// "LAUNCHER RANK/SIZE LOCAL_RANK/LOCAL_SIZE HOST:PORT", or the error.
std::string PlaceIn(std::string_view variables, const PlaceOverrides& overrides = {}) {
  Environment environment;
  for (const std::string_view entry : absl::StrSplit(variables, ' ', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(entry, '=');
    environment[parts.first] = parts.second;
  }
  const absl::StatusOr<internal::LaunchPlace> place = FindPlace(environment, overrides);
  if (!place.ok()) return std::string(place.status().message());
  return absl::StrFormat("%s %d/%d %d/%d %s:%d%s", place->launcher(), place->rank(), place->size(),
                         place->local_rank(), place->local_size(), place->master_host(),
                         place->master_port(), place->store_is_served() ? " served" : "");
}

// Task 6 of 7, which srun started from the node "login".
std::string Srun(std::string_view more = "") {
  return absl::StrCat(
      "SLURM_JOB_ID=0 SLURM_STEP_ID=3 SLURM_PROCID=6 SLURM_LOCALID=0 SLURM_NODEID=3 "
      "SLURM_TASKS_PER_NODE=2(x3),1 SLURM_JOB_NODELIST=node[01-03,07] ENVIRONMENT=BATCH "
      "SLURM_LAUNCH_NODE_IPADDR=10.0.0.99 SLURM_SRUN_COMM_PORT=4444 ",
      more);
}

TEST(SlurmLists, TheCompressedFormsExpand) {
  EXPECT_THAT(ExpandCounts("2(x3),1").value(), ElementsAre(2, 2, 2, 1));
  EXPECT_EQ(FirstHost("node[01-03,07]").value(), "node01");
  EXPECT_EQ(FirstHost("gpu7,node[1-2]").value(), "gpu7");
  EXPECT_EQ(FirstHost("rack[2,4]-n[010-012].ib,x").value(), "rack2-n010.ib");
  for (const char* bad : {"", "2(x0)", "2(3)", "2(x3", "x", "1,,2", "1(x99999999)"}) {
    EXPECT_FALSE(ExpandCounts(bad).ok()) << bad;
  }
  for (const char* bad : {"", "n[", "n[]", "n]", "n[a-b]", ",n"})
    EXPECT_FALSE(FirstHost(bad).ok()) << bad;
}

TEST(LaunchPlace, EachLauncherIsRead) {
  EXPECT_EQ(PlaceIn(""), "none 0/1 0/1 :0");
  EXPECT_EQ(PlaceIn(Srun()), "slurm 6/7 0/1 node01:15003");
  EXPECT_EQ(
      PlaceIn("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=7"),
      "torchrun 5/8 1/4 a:7");
  EXPECT_EQ(PlaceIn("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
                    "OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_RANK=3"),
            "openmpi 3/4 1/2 :0");
  EXPECT_EQ(PlaceIn("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"),
            "mpich 3/4 1/2 :0");
  EXPECT_EQ(PlaceIn("MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 "
                    "MV2_COMM_WORLD_LOCAL_SIZE=2 PMI_RANK=3 PMI_SIZE=4"),
            "mvapich 3/4 1/2 :0");
}

TEST(LaunchPlace, TheStepComesBeforeTheJobAndTheInnerLauncherBeforeTheOuter) {
  EXPECT_EQ(PlaceIn(Srun(
                "SLURM_STEP_NODELIST=node[03,07] SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_NODEID=1")),
            "slurm 6/8 0/4 node03:15003");
  EXPECT_EQ(PlaceIn(Srun("PMI_RANK=6 PMI_SIZE=7")), "slurm 6/7 0/1 node01:15003");
  EXPECT_EQ(PlaceIn(Srun("PMI_RANK=9 PMI_SIZE=14 MPI_LOCALRANKID=1")), "mpich 9/14 1/0 :0");
  const std::string nested = Srun(
      "RANK=13 WORLD_SIZE=14 LOCAL_RANK=1 MASTER_ADDR=a MASTER_PORT=7 "
      "TORCHELASTIC_USE_AGENT_STORE=True ");
  EXPECT_EQ(PlaceIn(nested), "torchrun 13/14 1/0 a:7 served");
  EXPECT_EQ(PlaceIn(nested, {.launcher = "slurm", .master_host = "b", .master_port = 9}),
            "slurm 6/7 0/1 b:9");
  EXPECT_EQ(PlaceIn(Srun("SLURM_DISTRIBUTION=arbitrary")), "slurm 6/7 0/1 :0");
}

TEST(LaunchPlace, OneMachineMeetsOnLoopback) {
  EXPECT_EQ(PlaceIn(Srun("SLURM_TASKS_PER_NODE=7 SLURM_NODEID=0")),
            "slurm 6/7 0/7 127.0.0.1:15003");
}

TEST(LaunchPlace, RanksThatWouldEachTrainAloneAreAnError) {
  EXPECT_THAT(PlaceIn("RANK=1"), HasSubstr("RANK and WORLD_SIZE must both be set"));
  EXPECT_THAT(PlaceIn("WORLD_SIZE=2"), HasSubstr("must both be set"));
  EXPECT_THAT(PlaceIn("SLURM_PROCID=1"), HasSubstr("must both be set"));
  EXPECT_THAT(PlaceIn("PMIX_RANK=0"), HasSubstr("each would train alone"));
  EXPECT_THAT(PlaceIn(Srun("RANK=0 WORLD_SIZE=1")), HasSubstr("slurm started 7 processes"));
  EXPECT_THAT(PlaceIn(Srun(), {.launcher = "none"}), HasSubstr("each would train alone"));
  EXPECT_THAT(PlaceIn(Srun(), {.launcher = "mpi"}), HasSubstr("variables of mpi are not set"));
}

TEST(LaunchPlace, AJobScriptIsNotARank) {
  const std::string script =
      "ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_NODELIST=a ";
  EXPECT_THAT(PlaceIn(script), HasSubstr("Put `srun` before"));
  EXPECT_EQ(PlaceIn(script, {.launcher = "none"}), "none 0/1 0/1 :0");
  EXPECT_EQ(PlaceIn(script + "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4"),
            "openmpi 1/4 1/0 :0");
  EXPECT_EQ(PlaceIn("SLURM_NTASKS=4 SLURM_JOB_NODELIST=a"), "none 0/1 0/1 :0");
}

TEST(LaunchPlace, ASpecialStepMayBeSigned) {
  const std::string script = "SLURM_PROCID=0 SLURM_JOB_NODELIST=a SLURM_STEP_ID=";
  for (const char* step : {"-5", "-6", "4294967291"}) {
    EXPECT_THAT(PlaceIn(absl::StrCat(script, step, " SLURM_NTASKS=1")),
                testing::StartsWith("slurm 0/1"));
    const std::string four = absl::StrCat(script, step, " SLURM_NTASKS=4");
    EXPECT_THAT(PlaceIn(four), HasSubstr("Put `srun` before"));
    EXPECT_EQ(PlaceIn(four, {.launcher = "none"}), "none 0/1 0/1 :0");
    EXPECT_EQ(PlaceIn(four + " OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4"),
              "openmpi 1/4 1/0 :0");
  }
}

TEST(LaunchPlace, EveryReleaseOfMvapichIsRead) {
  EXPECT_EQ(PlaceIn("MVP_COMM_WORLD_RANK=3 MVP_COMM_WORLD_SIZE=4 MVP_COMM_WORLD_LOCAL_RANK=1 "
                    "MVP_COMM_WORLD_LOCAL_SIZE=2 PMI_ID=3"),
            "mvapich 3/4 1/2 :0");
  EXPECT_EQ(
      PlaceIn("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", {.launcher = "mvapich"}),
      "mvapich 3/4 1/2 :0");
  EXPECT_THAT(LauncherNames(), testing::Contains("mvapich").Times(1));
}

TEST(LaunchPlace, WhatAJobScriptExportsGivesWayToItsLauncher) {
  for (const char* exported :
       {"WORLD_SIZE=7", "RANK=0", "RANK=0 WORLD_SIZE=7 LOCAL_RANK=5", "RANK=6 WORLD_SIZE=7"}) {
    EXPECT_EQ(PlaceIn(Srun(exported)), "slurm 6/7 0/1 node01:15003") << exported;
    EXPECT_EQ(PlaceIn(Srun(exported), {.launcher = "slurm"}), "slurm 6/7 0/1 node01:15003");
    EXPECT_EQ(PlaceIn(absl::StrCat(exported,
                                   " OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=7 MASTER_ADDR=a")),
              "openmpi 6/7 6/0 a:29500");
  }
  EXPECT_EQ(PlaceIn("WORLD_SIZE=1"), "none 0/1 0/1 :0");
  const std::string script = "ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=2 WORLD_SIZE=2 ";
  EXPECT_THAT(PlaceIn(script), HasSubstr("Put `srun` before"));
  EXPECT_EQ(PlaceIn(script + "RANK=1 MASTER_ADDR=a"), "torchrun 1/2 1/0 a:29500");
}

TEST(LaunchPlace, TorchrunItselfNeverGivesWay) {
  EXPECT_EQ(PlaceIn(Srun("RANK=0 WORLD_SIZE=7 MASTER_ADDR=a TORCHELASTIC_RUN_ID=none")),
            "torchrun 0/7 0/0 a:29500");
  EXPECT_THAT(PlaceIn("SLURM_PROCID=0 SLURM_NTASKS=1 RANK=1 WORLD_SIZE=4", {.launcher = "slurm"}),
              HasSubstr("torchrun started 4 processes"));
}

TEST(LaunchPlace, AnExportedSizeThatDisagreesIsAnErrorUnlessTheLauncherIsNamed) {
  EXPECT_THAT(PlaceIn(Srun("WORLD_SIZE=28")), HasSubstr("WORLD_SIZE is 28, but slurm started 7"));
  EXPECT_THAT(PlaceIn("WORLD_SIZE=2 PMI_RANK=0 PMI_SIZE=4"), HasSubstr("but mpich started 4"));
  for (const char* exported : {"RANK=0 WORLD_SIZE=28", "RANK=1 WORLD_SIZE=4"})
    EXPECT_THAT(PlaceIn(Srun(exported)), HasSubstr("process 6 of the 7 that slurm started"));
  for (const char* exported : {"WORLD_SIZE=28", "RANK=0 WORLD_SIZE=28"})
    EXPECT_EQ(PlaceIn(Srun(exported), {.launcher = "slurm"}), "slurm 6/7 0/1 node01:15003");
  EXPECT_EQ(PlaceIn(Srun("RANK=25 WORLD_SIZE=28 MASTER_ADDR=a")), "torchrun 25/28 25/0 a:29500");
}

TEST(LaunchPlace, ABadValueNamesItsVariable) {
  EXPECT_THAT(PlaceIn("RANK=x WORLD_SIZE=2"), HasSubstr("RANK: \"x\" is not a whole number"));
  EXPECT_THAT(PlaceIn("RANK=2 WORLD_SIZE=2"), HasSubstr("the first below the second"));
  EXPECT_THAT(PlaceIn(Srun("SLURM_JOB_NODELIST=n[")), HasSubstr("SLURM_JOB_NODELIST"));
  EXPECT_THAT(PlaceIn("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a:1"), HasSubstr("without a port"));
  EXPECT_THAT(PlaceIn("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000"), HasSubstr("65535"));
}

}  // namespace
}  // namespace regatta
