#include "gradsync/dtype.h"

#include <array>
#include <cstddef>
#include <string_view>

namespace gradsync {
namespace {

struct Traits {
  std::string_view name;
  int size;
};

// Indexed by DType.
constexpr auto kTraits = std::to_array<Traits>({
    {"unknown", 0},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
});

const Traits& TraitsOf(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  return kTraits[index < kTraits.size() ? index : 0];
}

}  // namespace

int SizeOf(DType dtype) { return TraitsOf(dtype).size; }

std::string_view NameOf(DType dtype) { return TraitsOf(dtype).name; }

}  // namespace gradsync
