// Feeds a group's Voters with damaged frames, through the parser that their connections use.
// Whatever a neighbour sends, nothing may crash, and no member may be handed a bucket that its plan
// does not have.

#include <google/protobuf/text_format.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "client/vote/net/frames.h"
#include "common/protocol.h"
#include "tests/client/vote/voting_group.h"
#include "tests/fuzz/mutate.h"

namespace gradsync::internal {
namespace {

using testing::Choices;

constexpr std::uint32_t kMembers = 10;  // Member 8 has both a parent and a child.

v1::Operation OperationAt(std::size_t index) {
  const std::string parameters =
      "parameters { backend: 1 averaging { in_place: true } specs { name: 'a' dtype: 3 shape { "
      "sizes: 4 } } specs { name: 'b' dtype: 3 } }";
  const std::array<std::string, 8> texts = {
      "register_set { " + parameters + " }",
      R"(step { reports { set: 1 used: '\3' dense: '\3' arrival_order: [1, 0] times {} } })",
      R"(step { reports { set: 1 used: '\1' sparse { sparse_dims: 1 rows: 2 } progress: 1 } })",
      R"(step { reports { set: 1 used: '\2' late: '\2' withheld: '\2' )" + parameters + " } }",
      "follow { refuse_uneven: true }",
      "exchange { value: 'x' }",
      "collective { kind: 4 dtype: 3 shape { sizes: 2 } }",
      "framework_collective { sends: 2 receives: 2 contents { model: 1 } }"};
  v1::Operation operation;
  if (!google::protobuf::TextFormat::ParseFromString(texts.at(index), &operation)) std::abort();
  return operation;
}

// Replaces the vote of `message` with what the parser makes of a damaged copy of its bytes.
void Damage(VotingGroup::Message& message, Choices& choices) {
  if (!message.vote) return;
  v1::Frame frame;
  *frame.mutable_vote() = *message.vote;
  for (int count = choices.Below(4); count > 0; --count) testing::Mutate(frame, choices);
  std::string bytes = EncodeFrame(frame);
  if (choices.Below(4) == 1)
    bytes.replace(choices.Below(bytes.size()), 2, choices.Bytes(choices.Below(8)));
  FrameReader reader;
  const std::size_t split = choices.Below(bytes.size() + 1);
  reader.Append(bytes.substr(0, split));
  auto read = reader.Next(kMaxMessageBytes);
  if (read.ok() && !read->has_value()) {
    reader.Append(bytes.substr(split));
    read = reader.Next(kMaxMessageBytes);
  }
  const std::optional<v1::Frame> parsed = read.value_or(std::nullopt);
  message.vote = parsed ? std::optional(parsed->vote()) : std::nullopt;
}

void CheckAnswers(VotingGroup& group) {
  for (std::uint32_t member = 0; member < kMembers; ++member) {
    for (const auto& [operation, answer] : group.decided(member)) {
      if (!operation.has_step()) continue;
      for (const v1::SetVerdict& verdict : answer.verdict().sets()) {
        // Two parameters make at most two buckets.
        for (const std::uint32_t bucket : verdict.buckets()) {
          if (bucket >= 2) std::abort();
        }
      }
    }
  }
}

}  // namespace
}  // namespace gradsync::internal

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace gradsync::internal;  // NOLINT(google-build-using-namespace)
  google::protobuf::SetLogHandler(nullptr);
  Choices choices({data, size});
  VotingGroup group(kMembers);
  for (int round = 0; round < 6 && !choices.empty(); ++round) {
    const gradsync::v1::Operation operation = OperationAt(round == 0 ? 0 : choices.Below(8));
    const std::size_t follower = round == 0 ? kMembers : choices.Below(std::size_t{4} * kMembers);
    for (std::uint32_t member = 0; member < kMembers; ++member) {
      group.Cast(member, member == follower && operation.has_step() ? OperationAt(4) : operation);
    }
    const std::size_t damaged = choices.Below(std::size_t{5} * kMembers);
    for (std::size_t count = 0; !group.in_flight().empty(); group.Deliver()) {
      if (++count == damaged) Damage(group.in_flight().front(), choices);
    }
    if (group.decided(kMembers - 1).empty()) break;
  }
  CheckAnswers(group);
  return 0;
}
