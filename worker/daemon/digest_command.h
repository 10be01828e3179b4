#pragma once

namespace regatta {

// `worker digest`: prints the digest that a site's policy must list to let a job's code run.
int PrintCodeDigest(int argc, char** argv);

}  // namespace regatta
