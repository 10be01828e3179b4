// Included before everything in a sanitized build. Abseil's and Protobuf's headers change their
// layouts when they see a sanitizer, which the prebuilt libraries did not.
#pragma once

#include "absl/base/config.h"

#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_LEAK_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER
