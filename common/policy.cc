#include "common/policy.h"

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/finding_text.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace gradsync {
namespace {

std::string Normalised(absl::string_view word) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(absl::StripAsciiWhitespace(word)), {{"_", "-"}});
}

absl::StatusOr<v1::FindingKind> ParseKind(const std::string& name) {
  std::vector<std::string> choices;
  for (int value = v1::FindingKind_MIN + 1; value <= v1::FindingKind_MAX; ++value) {
    const auto kind = static_cast<v1::FindingKind>(value);
    if (KindName(kind) == name) return kind;
    if (IsAdjustable(kind)) choices.emplace_back(KindName(kind));
  }
  return absl::InvalidArgumentError(absl::StrCat(
      Quote(name), " is no kind of finding; the choices are ", absl::StrJoin(choices, ", ")));
}

absl::StatusOr<v1::Action> ParseAction(v1::FindingKind kind, const std::string& name) {
  const std::map<std::string, v1::Action> actions = {
      {"ignore", v1::ACTION_IGNORE}, {"warn", v1::ACTION_WARN}, {"stop", v1::ACTION_STOP}};
  const std::string kind_name(KindName(kind));
  if (!IsAdjustable(kind) && name != "stop") {
    return absl::InvalidArgumentError(
        absl::StrCat("a job cannot go on after ", kind_name, ", so its only choice is stop"));
  }
  if (const auto found = actions.find(name); found != actions.end()) return found->second;
  return absl::InvalidArgumentError(absl::StrCat(kind_name,
                                                 " must be followed by =ignore, =warn or =stop",
                                                 name.empty() ? "" : ", not " + Quote(name)));
}

}  // namespace

bool IsAdjustable(v1::FindingKind kind) {
  switch (kind) {
    case v1::FINDING_KIND_OPERATION_MISMATCH:
    case v1::FINDING_KIND_RANK_SILENT:
    case v1::FINDING_KIND_STALL:
    case v1::FINDING_KIND_BYPASS:
    case v1::FINDING_KIND_MISSING_GRADIENT:
    case v1::FINDING_KIND_STRAGGLER:
    case v1::FINDING_KIND_NON_FINITE:
    case v1::FINDING_KIND_REPLICA_DRIFT:
    case v1::FINDING_KIND_UNAVERAGED_GRADIENT:
    case v1::FINDING_KIND_REPEATED_DATA:
      return true;
    default:
      return false;
  }
}

absl::Status ParsePolicies(std::string_view text, v1::Settings& settings) {
  const std::string whole(text);
  for (const absl::string_view item : absl::StrSplit(whole, ',', absl::SkipWhitespace())) {
    const std::pair<absl::string_view, absl::string_view> sides =
        absl::StrSplit(item, absl::MaxSplits('=', 1));
    GRADSYNC_ASSIGN_OR_RETURN(const v1::FindingKind kind, ParseKind(Normalised(sides.first)));
    GRADSYNC_ASSIGN_OR_RETURN(const v1::Action action, ParseAction(kind, Normalised(sides.second)));
    v1::Policy& policy = *settings.add_policies();
    policy.set_kind(kind);
    policy.set_action(action);
  }
  return absl::OkStatus();
}

v1::Action ActionFor(const v1::Settings& settings, v1::FindingKind kind) {
  v1::Action action = v1::ACTION_UNSPECIFIED;
  for (const v1::Policy& policy : settings.policies()) {
    if (policy.kind() == kind && IsAdjustable(kind)) action = policy.action();
  }
  return action;
}

bool Tolerates(const v1::Settings& settings, v1::FindingKind kind) {
  const v1::Action action = ActionFor(settings, kind);
  return action == v1::ACTION_IGNORE || action == v1::ACTION_WARN;
}

}  // namespace gradsync
