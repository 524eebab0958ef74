#include "common/module_names.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/text.h"

namespace gradsync {
namespace {

constexpr std::size_t kMaxListed = 6;

// Returns the modules that enclose the parameter `name`, outermost first and each with a trailing
// dot. For "a.b.weight" these are "a." and "a.b.".
std::vector<std::string> ModulesOf(const std::string& name) {
  std::vector<std::string> modules;
  for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    modules.push_back(name.substr(0, dot + 1));
  }
  return modules;
}

}  // namespace

ModuleNames::ModuleNames(std::span<const std::string> all) {
  for (const std::string& name : all) {
    for (const std::string& module : ModulesOf(name)) ++sizes_[module];
  }
}

std::vector<std::string> ModuleNames::Fold(std::span<const std::string> chosen) const {
  const ModuleNames among_chosen(chosen);
  std::vector<std::string> folded;
  std::set<std::string> listed;
  for (const std::string& name : chosen) {
    std::string shown = name;
    for (const std::string& module : ModulesOf(chosen.size() > kMaxListed ? name : "")) {
      const auto size = sizes_.find(module);
      if (size == sizes_.end() || size->second < 2) break;
      if (size->second != among_chosen.sizes_.at(module)) continue;
      shown = module + "*";
      break;
    }
    if (listed.insert(shown).second) folded.push_back(Printable(shown));
  }
  return folded;
}

std::string ModuleNames::List(std::span<const std::string> chosen) const {
  const std::vector<std::string> folded = Fold(chosen);
  if (folded.size() <= kMaxListed) return absl::StrJoin(folded, ", ");
  return absl::StrCat(absl::StrJoin(folded.begin(), folded.begin() + kMaxListed, ", "), " and ",
                      folded.size() - kMaxListed, " more");
}

}  // namespace gradsync
