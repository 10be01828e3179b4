#pragma once

namespace regatta {

// `worker describe`. Gives the exit code, unless this process becomes the trainer.
int DescribeData(int argc, char** argv);

}  // namespace regatta
