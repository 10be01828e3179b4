#pragma once

#include <span>

#include "common/numeric/codec.h"
#include "engine/hub/tensors.h"

namespace regatta {

// How many values of a model a codec compresses: those of its floating parameters.
size_t CompressedValues(const Layout& model);

// The update that a job with compression sends, after training `global` into `trained`. `unsent`
// has CompressedValues values. On entry it holds the error of earlier encodings, which is added to
// the change. On return it holds the error of this encoding.
HostTensors Compress(Codec codec, const TensorViews& global, const TensorViews& trained,
                     std::span<float> unsent);

}  // namespace regatta
