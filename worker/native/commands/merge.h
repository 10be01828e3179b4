#pragma once

namespace regatta {

// `worker merge`: adds an exported adapter to its pretrained weights. Gives the exit code.
int Merge(int argc, char** argv);

}  // namespace regatta
