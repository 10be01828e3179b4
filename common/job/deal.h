// How the positions of a job's one stream of samples are dealt among workers. Every replica works
// it out for itself, and gets the same answer.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/job/plan.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

using Ranges = std::vector<v1::SampleRange>;
using RangeList = google::protobuf::RepeatedPtrField<v1::SampleRange>;

v1::SampleRange MakeRange(uint64_t begin, uint64_t end);
// Adds `range` to the list, joining it to the last one if they touch.
void AppendRange(const v1::SampleRange& range, RangeList& list);

// Cuts `range` into one part per weight, in order, at multiples of `unit` from its start. No part
// is empty while there are units enough, so that every worker's speed goes on being measured.
Ranges Split(const v1::SampleRange& range, std::span<const double> weights, uint64_t unit);

// `speeds` as weights. One that is unknown (zero) counts as the mean of the others.
std::vector<double> WeightsOf(std::vector<double> speeds);

struct Deal {
  // One share for each worker. No share holds an empty range, or one that spans two epochs.
  std::vector<Ranges> shares;
  // The position once all the shares have been trained.
  v1::DataPosition next;
};

// Deals one round of `local_sgd` or `diloco`, or one step of `ddp`, to workers of the given speeds.
// Each local step takes one batch per worker, or what is left of the epoch. A step of `ddp` takes
// one batch per slot, however many workers are there, unless the plan has `joined_batch_shrinks`.
// Under `balanced` the samples are shared out by speed, and otherwise evenly.
Deal DealRound(const Plan& plan, uint64_t epoch_size, const v1::DataPosition& from,
               const std::vector<double>& speeds, bool owed_only = false);

// How many of a round's shards are enough once the round's deadline has passed. Each worker that
// the job can spare may hold up one shard.
size_t UpdatesNeeded(const Plan& plan);

// Under `ddp` and `fsdp`, for an epoch of `epoch_size` samples in all.
uint64_t StepsPerEpoch(const v1::JobSpec& job, uint64_t epoch_size);

// With local data: the positions in its own stream that a site of `rows` samples trains in step
// `step`, from 0. Each site gives every step the same share of its rows, so all end an epoch
// together. A small site's range may be empty.
v1::SampleRange SiteShare(const v1::JobSpec& job, uint64_t epoch_size, uint64_t rows,
                          uint64_t step);

}  // namespace regatta
