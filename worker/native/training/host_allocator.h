#pragma once

namespace regatta {

// Has LibTorch take its large tensors from a pool. Each step frees and allocates the same sizes.
// malloc either gives them back to the kernel, at a page fault for every 4 KiB, or keeps them in a
// heap that small tensors cut up, so that what `fsdp` frees is never used again.
//
// The pool never holds much more than the tensors did at their peak.
void PoolHostTensors();

}  // namespace regatta
