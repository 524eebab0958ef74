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
  // `all` holds the dotted name of every parameter of one model.
  explicit ModuleNames(std::span<const std::string> all);

  // Returns the names `chosen`, in order and escaped for printing. If there are more than six, each
  // outermost module whose parameters are all chosen replaces them with one entry, such as
  // "encoder.layer.3.*".
  [[nodiscard]] std::vector<std::string> Fold(std::span<const std::string> chosen) const;

  // Joins the result of Fold() with commas. After six entries, the text ends with a count such as
  // "and 12 more".
  [[nodiscard]] std::string List(std::span<const std::string> chosen) const;

 private:
  // How many parameters each module has, keyed by the module's name with a trailing dot.
  std::map<std::string, std::size_t> sizes_;
};

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_MODULE_NAMES_H_
