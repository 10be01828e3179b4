#pragma once

namespace regatta {

// `worker host`, which a daemon starts in place of a trainer for a job that runs Python code.
int HostScripts(int argc, char** argv);

}  // namespace regatta
