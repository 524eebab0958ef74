// Shortens lists of parameters by naming whole modules.
#ifndef GRADSYNC_COMMON_MODULE_NAMES_H_
#define GRADSYNC_COMMON_MODULE_NAMES_H_

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace gradsync {

class ModuleNames {
 public:
  // `all` are the dotted names of one model's parameters.
  explicit ModuleNames(std::span<const std::string> all);

  // `chosen`, in their order and printable. In a long list, the outermost module whose parameters
  // are all chosen stands for them, as in "encoder.layer.3.*".
  [[nodiscard]] std::vector<std::string> Fold(std::span<const std::string> chosen) const;

  // Fold(), joined with commas, and cut short with "and 12 more".
  [[nodiscard]] std::string List(std::span<const std::string> chosen) const;

 private:
  std::map<std::string, std::size_t> sizes_;  // By a module's name and its dot.
};

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_MODULE_NAMES_H_
