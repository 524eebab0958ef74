// Tests that records are matched by their numbers, whatever is dropped, added or delayed.

#include "server/core/state/record_matcher.h"

#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <random>
#include <set>

namespace gradsync::server {
namespace {

v1::BackwardRecord NumberedRecord(std::uint64_t synchronised, std::uint64_t unsynchronised,
                                  std::uint64_t member) {
  v1::BackwardRecord record;
  record.set_synchronised(synchronised);
  record.set_unsynchronised(unsynchronised);
  record.set_steps(member);
  return record;
}

TEST(RecordMatcher, CompletesExactlyTheStepsThatEveryMemberSent) {
  constexpr std::uint32_t kMembers = 3;
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::array<std::deque<v1::BackwardRecord>, kMembers> unsent;
    std::set<std::uint64_t> expected;
    for (std::uint64_t step = 0; step < 60; ++step) {
      expected.insert(step);
      for (std::uint32_t member = 0; member < kMembers; ++member) {
        if (random() % 10 == 0) {
          expected.erase(step);
        } else {
          unsent[member].push_back(NumberedRecord(step, 0, member));
        }
        if (member == 0 && random() % 4 == 0) unsent[0].push_back(NumberedRecord(step, 1, 0));
      }
    }
    RecordMatcher matcher(kMembers);
    std::set<std::uint64_t> completed;
    while (!(unsent[0].empty() && unsent[1].empty() && unsent[2].empty())) {
      const std::uint32_t member = random() % kMembers;
      if (unsent[member].empty()) continue;
      const std::vector<v1::BackwardRecord> records = matcher.Add(member, unsent[member].front());
      unsent[member].pop_front();
      for (std::size_t index = 0; index < records.size(); ++index) {
        ASSERT_EQ(records[index].steps(), index);
        ASSERT_EQ(records[index].synchronised(), records.front().synchronised());
        completed.insert(records[index].synchronised());
      }
    }
    ASSERT_EQ(completed, expected) << "seed " << seed;
  }
}

TEST(RecordMatcher, GivesUpTheOldestStepsOfAMemberThatIsFarAhead) {
  RecordMatcher matcher(2);
  for (std::uint64_t step = 0; step < 1000; ++step) matcher.Add(0, NumberedRecord(step, 0, 0));
  EXPECT_TRUE(matcher.Add(1, NumberedRecord(0, 0, 1)).empty());
  EXPECT_EQ(matcher.Add(1, NumberedRecord(999, 0, 1)).size(), 2);
}

}  // namespace
}  // namespace gradsync::server
