// Turns faulthandler's dump of every thread into the few lines that a finding shows.
#ifndef GRADSYNC_CLIENT_PYTHON_NATIVE_STACK_TEXT_H_
#define GRADSYNC_CLIENT_PYTHON_NATIVE_STACK_TEXT_H_

#include <span>
#include <string>
#include <string_view>

namespace gradsync::internal {

// The main thread first, then others that run the user's code. In each, the user's frames come
// first, innermost first. A file under one of `library_prefixes` is not the user's.
std::string StackText(std::string_view dump, std::span<const std::string> library_prefixes);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_PYTHON_NATIVE_STACK_TEXT_H_
