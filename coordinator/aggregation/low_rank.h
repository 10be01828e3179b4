// The rules for combining one adapter of clients whose ranks may differ. They do no I/O.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace regatta {

// One of an adapter's two matrices, in row-major order.
struct Factor {
  size_t rows = 0;
  size_t columns = 0;
  std::vector<double> values;
};

// The layer changes by scale * b * a. The product has the same shape for every client.
struct ClientAdapter {
  Factor a;
  Factor b;
  double scale = 1;
  double samples = 1;
  // The adapter's components from this index on are zero, and stay zero.
  size_t active_rank = 0;
};

// Pads the factors with zeros to one size, and averages them. Each factor then becomes the top left
// corner of the mean, at its own size.
void AveragePadded(std::span<Factor> factors);

// FlexLoRA: each adapter becomes the best approximation at its rank of the mean change, weighted by
// samples. The rows of `a` are orthonormal, and their signs do not depend on the clients' order.
void MergeByProducts(std::span<ClientAdapter> adapters);

// HetLoRA: as AveragePadded, with each factor weighted by its norm.
void MergeByNorms(std::span<ClientAdapter> adapters);

}  // namespace regatta
