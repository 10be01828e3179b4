#pragma once

namespace regatta {

// `worker predict`, with the arguments from "predict" on. Unless it fails, the process becomes a
// trainer.
int Predict(int argc, char** argv);

}  // namespace regatta
