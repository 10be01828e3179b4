// How much each client of a `personalized` job takes from each other one. It does no I/O.
#pragma once

#include <vector>

#include "regatta/v1/hub.pb.h"

namespace regatta {

// A square matrix with a row and a column for each client. Row i is client i's view of the others.
using Matrix = std::vector<std::vector<double>>;

// A matrix of NaN, for scores that are yet to be given. Only a finite score ever gets weight.
Matrix NoScores(size_t clients);

// Turns a validation loss into a score, of which higher is better.
double ScoreOfLoss(const v1::Trust::Validation& settings, double loss);

// PredictionScores scores each pair of clients by the distance between their predictions. An absent
// client is null. Distances are between probabilities, because adding a constant to raw logits
// would change their distance without changing any prediction.
using Predictions = google::protobuf::RepeatedPtrField<v1::Prediction>;
Matrix PredictionScores(const std::vector<const Predictions*>& clients);

// The weights with which each client mixes the updates. Each row is not negative, and sums to 1.
// Nobody takes from a client that is not `present`. Such a client, and any client without scores,
// takes only from itself. `scores` is for the rules that use scores.
Matrix TrustMatrix(const v1::Trust& rule, uint64_t round, const std::vector<bool>& present,
                   const Matrix& scores);

}  // namespace regatta
