// The rules for combining one adapter of clients whose ranks may differ. They do no I/O.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace regatta {

// Row-major.
struct Factor {
  size_t rows = 0;
  size_t columns = 0;
  std::vector<double> values;
};

// The layer changes by scale * b * a. All clients' have the same outer sizes.
struct ClientAdapter {
  Factor a;
  Factor b;
  double scale = 1;
  double samples = 1;
  // Its components from this one on are zero, and stay so.
  size_t active_rank = 0;
};

// Each becomes its own corner of the mean of all, padded with zeros.
void AveragePadded(std::span<Factor> factors);

// FlexLoRA: each becomes the best approximation at its rank of the mean change, weighted by
// samples. The rows of `a` are orthonormal, and their signs do not depend on the clients' order.
void MergeByProducts(std::span<ClientAdapter> adapters);

// HetLoRA: as AveragePadded, with each factor weighted by its norm.
void MergeByNorms(std::span<ClientAdapter> adapters);

}  // namespace regatta
