#include "coordinator/aggregation/trust.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace regatta {
namespace {

// What a row of prediction scores sums to.
constexpr double kPredictionScale = -10;
constexpr size_t kKeptDespiteThreshold = 2;

// The L1 distance between two predictions. A label that one of them leaves out has probability zero
// there.
double Distance(const v1::Prediction& one, const v1::Prediction& other) {
  double sum = 0;
  for (int i = 0, j = 0; i < one.labels_size() || j < other.labels_size();) {
    const bool first =
        j == other.labels_size() || (i < one.labels_size() && one.labels(i) <= other.labels(j));
    const bool second =
        i == one.labels_size() || (j < other.labels_size() && other.labels(j) <= one.labels(i));
    sum += std::abs((first ? one.probabilities(i++) : 0.0) -
                    (second ? other.probabilities(j++) : 0.0));
  }
  return sum;
}

double Overlap(const google::protobuf::ListValue& one, const google::protobuf::ListValue& other) {
  double sum = 0;
  for (int i = 0; i < one.values_size(); ++i)
    sum += one.values(i).number_value() * other.values(i).number_value();
  return sum;
}

// The softmax weights of client `own`, not yet divided by their sum.
std::vector<double> Softmax(const v1::Trust& rule, const std::vector<bool>& present,
                            const std::vector<double>& scores, size_t own) {
  std::vector<size_t> ranked;
  for (size_t j = 0; j < scores.size(); ++j) {
    if (present[j] && std::isfinite(scores[j])) ranked.push_back(j);
  }
  // Among equals, a client prefers itself.
  std::ranges::stable_sort(ranked, std::greater(),
                           [&](size_t j) { return std::pair(scores[j], j == own); });
  std::vector<double> weights(scores.size());
  for (size_t place = 0; place < ranked.size(); ++place) {
    const double score = scores[ranked[place]];
    if (rule.has_top_k() && place >= rule.top_k()) break;
    if (rule.has_threshold() && place >= kKeptDespiteThreshold && score <= rule.threshold()) break;
    weights[ranked[place]] = std::exp((score - scores[ranked[0]]) / rule.temperature());
  }
  return weights;
}

std::vector<double> WeightsOf(const v1::Trust& rule, const std::vector<bool>& present,
                              const Matrix& scores, size_t own) {
  if (rule.has_temperature()) return Softmax(rule, present, scores[own], own);
  std::vector<double> weights(present.size());
  const auto& topics = rule.oracle().topics();
  for (size_t j = 0; j < present.size() && !rule.has_local(); ++j) {
    if (present[j]) weights[j] = rule.has_oracle() ? Overlap(topics[own], topics[j]) : 1;
  }
  return weights;
}

}  // namespace

Matrix NoScores(size_t clients) {
  Matrix scores(clients, std::vector<double>(clients, NAN));
  return scores;
}

double ScoreOfLoss(const v1::Trust::Validation& settings, double loss) {
  return settings.score() == "perplexity" ? -std::exp(loss) : -loss;
}

Matrix PredictionScores(const std::vector<const Predictions*>& clients) {
  Matrix scores = NoScores(clients.size());
  for (size_t i = 0; i < clients.size(); ++i) {
    double total = 0;
    for (size_t j = 0; clients[i] != nullptr && j < clients.size(); ++j) {
      if (clients[j] == nullptr || clients[j]->size() != clients[i]->size()) continue;
      total += scores[i][j] = std::inner_product(clients[i]->begin(), clients[i]->end(),
                                                 clients[j]->begin(), 0.0, std::plus(), Distance);
    }
    for (double& score : scores[i]) score *= total > 0 ? kPredictionScale / total : 0;
  }
  return scores;
}

Matrix TrustMatrix(const v1::Trust& rule, uint64_t round, const std::vector<bool>& present,
                   const Matrix& scores) {
  Matrix trust(present.size(), std::vector<double>(present.size()));
  for (size_t i = 0; i < trust.size(); ++i) {
    if (present[i] && round >= rule.first_round()) trust[i] = WeightsOf(rule, present, scores, i);
    const double total = std::accumulate(trust[i].begin(), trust[i].end(), 0.0);
    if (total == 0) {
      trust[i][i] = 1;
      continue;
    }
    for (double& weight : trust[i]) weight /= total;
  }
  return trust;
}

}  // namespace regatta
