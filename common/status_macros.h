// Early returns for absl::Status and absl::StatusOr.
#ifndef GRADSYNC_COMMON_STATUS_MACROS_H_
#define GRADSYNC_COMMON_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define GRADSYNC_RETURN_IF_ERROR(expression)                                  \
  do {                                                                        \
    if (absl::Status gradsync_status = (expression); !gradsync_status.ok()) { \
      return gradsync_status;                                                 \
    }                                                                         \
  } while (false)

// Evaluates `expression`, an absl::StatusOr. Returns its error from the enclosing function, or
// moves its value into `target`, which is a declaration or an lvalue. This expands to several
// statements, so it needs braces to be the body of an `if`.
#define GRADSYNC_ASSIGN_OR_RETURN(target, expression) \
  GRADSYNC_ASSIGN_THROUGH(GRADSYNC_PASTE(gradsync_result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations.
#define GRADSYNC_ASSIGN_THROUGH(result, target, expression) \
  auto result = (expression);                               \
  if (!result.ok()) return result.status();                 \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define GRADSYNC_PASTE(a, b) GRADSYNC_PASTE_EXPANDED(a, b)
#define GRADSYNC_PASTE_EXPANDED(a, b) a##b

#endif  // GRADSYNC_COMMON_STATUS_MACROS_H_
