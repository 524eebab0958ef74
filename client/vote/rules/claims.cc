#include "client/vote/rules/claims.h"

#include <algorithm>
#include <functional>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/averaging.h"
#include "common/validation.h"

namespace gradsync::internal {
namespace {

constexpr unsigned kTopicShift = 56;

std::string Listing(const Specs& specs) {
  std::string text;
  for (const v1::TensorSpec& spec : specs) {
    absl::StrAppend(&text, spec.name().size(), "/", spec.name(), spec.dtype(), "[",
                    absl::StrJoin(spec.shape().sizes(), ","), "]");
  }
  return text;
}

}  // namespace

std::uint64_t HashOf(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

std::uint64_t HashOf(const v1::Parameters& parameters) {
  return HashOf(absl::StrCat(parameters.backend(), DescribeAveraging(parameters.averaging()), "/",
                             Listing(parameters.specs())));
}

std::uint64_t HashOf(const v1::Buffers& buffers) { return HashOf(Listing(buffers.specs())); }

std::uint64_t SubjectOf(Topic topic, std::uint64_t which) {
  return (static_cast<std::uint64_t>(topic) << kTopicShift) |
         (which % (std::uint64_t{1} << kTopicShift));
}

std::optional<v1::Refusal> AddClaim(std::uint64_t subject, std::uint64_t value,
                                    std::uint32_t member, v1::Ballot& ballot) {
  auto& claims = *ballot.mutable_claims();
  const auto known = std::ranges::lower_bound(claims, subject, {}, &v1::Claim::subject);
  if (known != claims.end() && known->subject() == subject) {
    if (known->value() == value) return std::nullopt;
    v1::Refusal refusal =
        NewRefusal(subject >= SubjectOf(Topic::kParameters) ? v1::REFUSAL_REASON_MODELS_DIFFER
                                                            : v1::REFUSAL_REASON_OPERATIONS_DIFFER);
    refusal.add_members(known->member());
    refusal.add_members(member);
    return refusal;
  }
  const auto position = known - claims.begin();
  v1::Claim& claim = *claims.Add();
  claim.set_subject(subject);
  claim.set_value(value);
  claim.set_member(member);
  std::rotate(claims.pointer_begin() + position, claims.pointer_end() - 1, claims.pointer_end());
  return std::nullopt;
}

std::optional<std::uint64_t> FindClaim(const v1::Ballot& ballot, std::uint64_t subject) {
  const auto found = std::ranges::find(ballot.claims(), subject, &v1::Claim::subject);
  return found == ballot.claims().end() ? std::nullopt : std::optional(found->value());
}

v1::Refusal NewRefusal(v1::RefusalReason reason, std::string_view detail) {
  v1::Refusal refusal;
  refusal.set_reason(reason);
  refusal.set_detail(std::string(detail));
  return refusal;
}

}  // namespace gradsync::internal
