#pragma once

namespace regatta {

// `worker digest`: prints what a policy lists in order to let a job's code run.
int PrintCodeDigest(int argc, char** argv);

}  // namespace regatta
