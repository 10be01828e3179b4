#include "coordinator/aggregation/low_rank.h"

#include <Eigen/Eigenvalues>
#include <Eigen/QR>
#include <algorithm>
#include <cmath>
#include <numeric>

namespace regatta {
namespace {

using Eigen::Index;
using Eigen::MatrixXd;
using View = Eigen::Map<Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>;

View ViewOf(Factor& factor) {
  return {factor.values.data(), static_cast<Index>(factor.rows),
          static_cast<Index>(factor.columns)};
}

// If the weights are all zero, the factors count equally.
void Average(const std::vector<Factor*>& factors, const std::vector<double>& weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  size_t rows = 0;
  size_t columns = 0;
  for (const Factor* factor : factors) {
    rows = std::max(rows, factor->rows);
    columns = std::max(columns, factor->columns);
  }
  MatrixXd mean = MatrixXd::Zero(rows, columns);
  for (size_t i = 0; Factor* factor : factors) {
    const double share = total > 0 ? weights[i++] / total : 1 / static_cast<double>(factors.size());
    mean.topLeftCorner(factor->rows, factor->columns) += share * ViewOf(*factor);
  }
  for (Factor* factor : factors)
    ViewOf(*factor) = mean.topLeftCorner(factor->rows, factor->columns);
}

void ClearUnused(ClientAdapter& adapter) {
  const size_t unused = adapter.a.rows - std::min(adapter.active_rank, adapter.a.rows);
  ViewOf(adapter.a).bottomRows(unused).setZero();
  ViewOf(adapter.b).rightCols(unused).setZero();
}

}  // namespace

void AveragePadded(std::span<Factor> factors) {
  std::vector<Factor*> all;
  for (Factor& factor : factors) all.push_back(&factor);
  Average(all, std::vector<double>(all.size(), 1));
}

// The mean change is left * right', with a column for each component of each client. Its singular
// vectors are found within the span of those columns, so the change itself is never formed.
void MergeByProducts(std::span<ClientAdapter> adapters) {
  size_t components = 0;
  double samples = 0;
  for (const ClientAdapter& adapter : adapters) {
    components += adapter.a.rows;
    samples += adapter.samples;
  }
  MatrixXd left(adapters[0].b.rows, components);
  MatrixXd right(adapters[0].a.columns, components);
  for (size_t first = 0; ClientAdapter& adapter : adapters) {
    left.middleCols(first, adapter.a.rows) =
        adapter.samples / samples * adapter.scale * ViewOf(adapter.b);
    right.middleCols(first, adapter.a.rows) = ViewOf(adapter.a).transpose();
    first += adapter.a.rows;
  }
  const Index span = std::min(right.rows(), right.cols());
  MatrixXd basis = MatrixXd::Identity(right.rows(), span);
  basis.applyOnTheLeft(Eigen::HouseholderQR<MatrixXd>(right).householderQ());
  const MatrixXd coordinates = right.transpose() * basis;
  const MatrixXd change = left * coordinates;
  const MatrixXd square = change.transpose() * change;
  // The eigenvalues ascend.
  const MatrixXd turn =
      Eigen::SelfAdjointEigenSolver<MatrixXd>(square).eigenvectors().rowwise().reverse();
  MatrixXd directions = basis * turn;
  MatrixXd images = change * turn;
  for (Index k = 0; k < span; ++k) {
    Index largest = 0;
    directions.col(k).cwiseAbs().maxCoeff(&largest);
    if (directions(largest, k) > 0) continue;
    directions.col(k) *= -1;
    images.col(k) *= -1;
  }
  for (ClientAdapter& adapter : adapters) {
    const Index rank = std::min(span, static_cast<Index>(adapter.a.rows));
    ViewOf(adapter.a).setZero().topRows(rank) = directions.leftCols(rank).transpose();
    ViewOf(adapter.b).setZero().leftCols(rank) = images.leftCols(rank) / adapter.scale;
  }
}

void MergeByNorms(std::span<ClientAdapter> adapters) {
  std::ranges::for_each(adapters, ClearUnused);
  for (const auto member : {&ClientAdapter::a, &ClientAdapter::b}) {
    std::vector<Factor*> factors;
    std::vector<double> norms;
    for (ClientAdapter& adapter : adapters) {
      factors.push_back(&(adapter.*member));
      norms.push_back(ViewOf(adapter.*member).norm());
    }
    Average(factors, norms);
  }
  std::ranges::for_each(adapters, ClearUnused);
}

}  // namespace regatta
