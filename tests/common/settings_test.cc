// Tests of how policies are parsed, and of how lists of parameters are shortened.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "common/module_names.h"
#include "common/policy.h"

namespace gradsync {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST(PolicyTest, IsReadAsPeopleTypeItAndTheLastWordCounts) {
  v1::Settings settings;
  ASSERT_EQ(
      ParsePolicies(" Non_Finite = STOP ,, stall=stop,stall=ignore,rank-died=stop\r", settings),
      absl::OkStatus());
  EXPECT_EQ(ActionFor(settings, v1::FINDING_KIND_NON_FINITE), v1::ACTION_STOP);
  EXPECT_EQ(ActionFor(settings, v1::FINDING_KIND_STALL), v1::ACTION_IGNORE);
  EXPECT_EQ(ActionFor(settings, v1::FINDING_KIND_STRAGGLER), v1::ACTION_UNSPECIFIED);
}

TEST(PolicyTest, MistakeIsRefusedWithTheChoices) {
  for (const auto& [text, complaint] : std::vector<std::pair<std::string, std::string>>{
           {"stragler=warn", "missing-gradient, straggler, non-finite"},
           {"stall=abort", "=ignore, =warn or =stop, not \"abort\""},
           {"stall", "=ignore, =warn or =stop"},
           {"rank-died=ignore", "only choice is stop"}}) {
    v1::Settings settings;
    EXPECT_THAT(ParsePolicies(text, settings).ToString(), HasSubstr(complaint));
  }
}

TEST(ModuleNamesTest, LongListNamesTheOutermostModulesThatItHoldsWhole) {
  const std::vector<std::string> all = {"a.0.b", "a.0.w", "a.1.b", "a.1.w", "ab.b", "ab.w",
                                        "c.0.b", "c.0.w", "c.1.b", "c.1.w", "d.w",  "e"};
  const ModuleNames modules(all);
  std::vector<std::string> chosen = all;
  std::erase_if(chosen, [](const std::string& name) { return name == "ab.b" || name == "c.1.b"; });
  EXPECT_THAT(modules.Fold(chosen), ElementsAre("a.*", "ab.w", "c.0.*", "c.1.w", "d.w", "e"));
  chosen.resize(2);
  EXPECT_EQ(modules.List(chosen), "a.0.b, a.0.w");
}

}  // namespace
}  // namespace gradsync
