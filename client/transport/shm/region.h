// Memory that the members on one host share.
//
// It has no name, so nothing is left of it once its members have ended, however they end. It is
// handed over only between processes of one user.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SHM_REGION_H_
#define GRADSYNC_CLIENT_TRANSPORT_SHM_REGION_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/transport/monitor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// Owns a descriptor, or none if it is negative.
class File {
 public:
  explicit File(int descriptor = -1) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File();

  [[nodiscard]] int get() const { return descriptor_; }

 private:
  int descriptor_;
};

// One member's view. It starts as zeros, and a forked child does not get it.
class Region {
 public:
  // `presence` is an empty file that all the members have, in which each locks the byte of its
  // seat.
  static absl::StatusOr<std::unique_ptr<Region>> Map(const File& memory, std::size_t bytes,
                                                     File presence, int seat);
  ~Region();

  [[nodiscard]] std::byte* data() const { return data_; }

  // False once that member's process has ended, or has destroyed its Region.
  [[nodiscard]] bool IsPresent(int seat) const;

 private:
  Region(std::byte* data, std::size_t bytes, File presence)
      : data_(data), bytes_(bytes), presence_(std::move(presence)) {}

  std::byte* const data_;
  const std::size_t bytes_;
  const File presence_;
};

struct Hosts {
  // Each host's members, ascending, in the order of their first. Without shared memory, each
  // member is a host.
  std::vector<std::vector<int>> members;
  int own = 0;
  int seat = 0;                    // This member's place on its host.
  std::unique_ptr<Region> region;  // Null without shared memory.
  std::string obstacle;            // As in Route.
};

// Finds out which members share a host, and gives each host's `bytes_for(their number)` of memory.
// If any cannot have it, none does. Every member makes this call.
absl::StatusOr<Hosts> ShareMemory(const TransportOptions& options, Monitor& monitor,
                                  const std::function<std::size_t(int)>& bytes_for);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SHM_REGION_H_
