#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define RETURN_IF_ERROR(expression)                                            \
  do {                                                                         \
    if (absl::Status outcome_ = (expression); !outcome_.ok()) return outcome_; \
  } while (false)

#define REGATTA_JOIN_INNER(a, b) a##b
#define REGATTA_JOIN(a, b) REGATTA_JOIN_INNER(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define REGATTA_ASSIGN_OR_RETURN(holder, target, expression) \
  auto holder = (expression);                                \
  if (!holder.ok()) return holder.status();                  \
  target = *std::move(holder)
// NOLINTEND(bugprone-macro-parentheses)

#define ASSIGN_OR_RETURN(target, expression) \
  REGATTA_ASSIGN_OR_RETURN(REGATTA_JOIN(holder_, __LINE__), target, expression)
