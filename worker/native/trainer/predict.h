#pragma once

namespace regatta {

// The main function of the trainer that `worker predict` has become. `descriptor` is the number of
// the open file that holds its PredictOrder. Gives the exit code.
int RunPrediction(const char* descriptor);

}  // namespace regatta
