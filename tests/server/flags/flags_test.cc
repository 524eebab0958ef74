// Checks the command-line syntax that both programs share.

#include "server/flags/flags.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

namespace gradsync::server {
namespace {

class FlagsTest : public testing::Test {
 protected:
  absl::StatusOr<CommandLine> Parse(const std::vector<std::string>& arguments) const {
    return ParseCommandLine(flags_, arguments);
  }
  std::string Error(const std::vector<std::string>& arguments) const {
    return std::string(Parse(arguments).status().message());
  }

  std::string text_ = "default";
  std::uint32_t number_ = 7;
  bool is_on_ = false;
  const std::vector<Flag> flags_ = {{"--text", "TEXT", &text_, "Some text."},
                                    {"--number", "N", &number_, "A number."},
                                    {"--on", "", &is_on_, "A switch."}};
};

TEST_F(FlagsTest, FlagsAndPositionalsMixInAnyOrder) {
  const CommandLine line = Parse({"a", "--on", "b", "--number=010", ""}).value();
  EXPECT_THAT(line.positionals, testing::ElementsAre("a", "b", ""));
  EXPECT_THAT(line.given_flags, testing::UnorderedElementsAre("--on", "--number"));
  EXPECT_EQ(text_, "default");
  EXPECT_EQ(number_, 10);
  EXPECT_TRUE(is_on_);
}

TEST_F(FlagsTest, TheLastOfARepeatedFlagCounts) {
  ASSERT_TRUE(Parse({"--text", "a", "--on", "--text=b", "--on"}).ok());
  EXPECT_EQ(text_, "b");
  EXPECT_TRUE(is_on_);
}

TEST_F(FlagsTest, AValueIsTakenAsItIs) {
  for (const std::string value : {"-", "-h", "[::]:0", "[a,b]", "a=b", "{}", " a b "}) {
    ASSERT_TRUE(Parse({"--text", value}).ok()) << value;
    EXPECT_EQ(text_, value);
  }
  ASSERT_TRUE(Parse({"--text=--on"}).ok());
  EXPECT_EQ(text_, "--on");
}

TEST_F(FlagsTest, AMissingValueDoesNotConsumeTheNextArgument) {
  for (const std::vector<std::string>& arguments : std::vector<std::vector<std::string>>{
           {"--text"}, {"--text", ""}, {"--text", "--on"}, {"--text=", "a"}}) {
    EXPECT_EQ(Error(arguments), "--text needs a value");
  }
}

TEST_F(FlagsTest, ASwitchTakesNoValue) {
  for (const char* argument : {"--on=", "--on=false"}) {
    EXPECT_EQ(Error({argument}), "--on takes no value");
  }
}

TEST_F(FlagsTest, ANumberIsFromOneToABillion) {
  for (const char* bad : {"0", "-1", "1.5", "0x10", "1000000001", "many"}) {
    EXPECT_THAT(Error({"--number", bad}), testing::StartsWith("--number takes a whole number"));
  }
  EXPECT_TRUE(Parse({"--number", "1000000000"}).ok());
}

TEST_F(FlagsTest, AnUnknownFlagIsNamedWithoutItsValue) {
  EXPECT_EQ(Error({"--tex", "a"}), "unknown flag --tex");
  EXPECT_EQ(Error({"-x"}), "unknown flag -x");
  for (const std::string& error : {Error({"--token", "hunter2"}), Error({"--token=hunter2"})}) {
    EXPECT_THAT(error, testing::EndsWith("give a token in a file"));
    EXPECT_THAT(error, testing::Not(testing::HasSubstr("hunter2")));
  }
}

TEST_F(FlagsTest, TheHelpDescribesEachFlag) {
  EXPECT_TRUE(Parse({"-h"}).value().wants_help);
  EXPECT_THAT(DescribeFlags(flags_), testing::ContainsRegex("--text TEXT +Some text"));
  EXPECT_THAT(DescribeFlags(flags_), testing::ContainsRegex("--on +A switch"));
}

}  // namespace
}  // namespace gradsync::server
