// Turns faulthandler's dump of every thread into the few lines that a finding shows.
#ifndef GRADSYNC_CLIENT_PYTHON_NATIVE_STACK_TEXT_H_
#define GRADSYNC_CLIENT_PYTHON_NATIVE_STACK_TEXT_H_

#include <span>
#include <string>
#include <string_view>

namespace gradsync::internal {

// Returns one line for each frame shown. The main thread comes first, then up to two other threads
// that run the user's code. For each thread, the user's frames are listed, innermost first, and
// then the library frames that the user's code has called, marked "inside". Files of installed
// packages, and files under one of `library_prefixes`, count as libraries.
std::string StackText(std::string_view dump, std::span<const std::string> library_prefixes);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_PYTHON_NATIVE_STACK_TEXT_H_
