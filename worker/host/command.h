#pragma once

namespace regatta {

// `worker host`, which a daemon starts for a job of Python code, as it starts a trainer for others.
int HostScripts(int argc, char** argv);

}  // namespace regatta
