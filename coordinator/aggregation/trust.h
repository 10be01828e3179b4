// How much each client of a `personalized` job takes from each other one. It does no I/O.
#pragma once

#include <vector>

#include "regatta/v1/hub.pb.h"

namespace regatta {

// Client by client. Row i is client i's view of the others.
using Matrix = std::vector<std::vector<double>>;

// Scores that are yet to be given. Only a finite score ever gets weight.
Matrix NoScores(size_t clients);

// What a validation loss counts as.
double ScoreOfLoss(const v1::Trust::Validation& settings, double loss);

// Of each client's predictions, or null for one that is absent. Distances are between
// probabilities, as those of raw logits change with a shift that changes no prediction.
using Predictions = google::protobuf::RepeatedPtrField<v1::Prediction>;
Matrix PredictionScores(const std::vector<const Predictions*>& clients);

// Rows are not negative, and sum to 1. A client that is not `present` gives nothing, and it and any
// without scores take only from themselves. `scores` is for the rules that have them.
Matrix TrustMatrix(const v1::Trust& rule, uint64_t round, const std::vector<bool>& present,
                   const Matrix& scores);

}  // namespace regatta
