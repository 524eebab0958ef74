#include "server/os/address.h"

#include <algorithm>
#include <cstddef>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace gradsync::server {
namespace {

bool IsHost(const std::string& host) {
  const bool bracketed = host.size() > 2 && host.front() == '[' && host.back() == ']';
  const std::string bare = bracketed ? host.substr(1, host.size() - 2) : host;
  const std::string punctuation = bracketed ? ":.%" : ".-_";
  return !bare.empty() && std::ranges::all_of(bare, [&](char c) {
    return absl::ascii_isalnum(c) || punctuation.find(c) != std::string::npos;
  });
}

}  // namespace

std::string Address::ToString() const { return absl::StrCat(host, ":", port); }

absl::StatusOr<Address> ParseAddress(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  std::uint32_t port = 0;
  if (colon == std::string::npos || !IsHost(text.substr(0, colon)) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) ||
      port > std::numeric_limits<std::uint16_t>::max()) {
    return absl::InvalidArgumentError(Quote(text) + " is not HOST:PORT, such as 127.0.0.1:29470");
  }
  return Address{text.substr(0, colon), static_cast<std::uint16_t>(port)};
}

}  // namespace gradsync::server
