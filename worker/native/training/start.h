#pragma once

#include "worker/native/training/bundle.h"

namespace regatta {

// The tensors of a job's `init_from` under the model's names, for MatchTensors to check. They may
// have come with a wrapper's prefix, such as "module.", or as PEFT names an adapter's.
//
// An adapter may lack some layers. Those start as in a new adapter, which changes no output, and a
// line on stderr says so.
Bundle NamedForModel(Bundle given, const State& model);

}  // namespace regatta
