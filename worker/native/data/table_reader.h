#pragma once

#include <memory>

#include "worker/native/data/table_cells.h"

namespace regatta {

// Gives a table's rows as a model's inputs, once it has been Encoded.
std::shared_ptr<const SampleReader> MakeTableReader(std::shared_ptr<const Cells> cells);

}  // namespace regatta
