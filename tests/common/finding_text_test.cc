// Tests of the text that people read: lists of ranks, clipped names, and rendered findings.
#include "common/finding_text.h"

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "common/rank_text.h"
#include "common/text.h"

namespace gradsync {
namespace {

using Ranks = std::vector<std::uint32_t>;

v1::Finding Parse(const std::string& text) {
  v1::Finding finding;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &finding));
  return finding;
}

TEST(RankSetTest, FoldsRuns) {
  EXPECT_EQ(FormatRankSet(Ranks{0, 1, 2, 4, 6, 7}), "0-2,4,6-7");
  EXPECT_EQ(NameRanks(Ranks{}), "no rank");
  EXPECT_EQ(NameRanks(Ranks{3}), "rank 3");
  EXPECT_EQ(NameRanks(Ranks{3, 5}), "ranks 3,5");
}

TEST(RankSetTest, ASentenceNamesEightRunsAndCountsTheRest) {
  Ranks ranks = {0, 1, 2, 4, 6, 8, 10, 12, 14, 16, 17};
  EXPECT_EQ(NameRanks(ranks), "ranks 0-2,4,6,8,10,12,14,16-17");
  ranks.insert(ranks.end(), {19, 20});
  EXPECT_EQ(NameRanks(ranks), "ranks 0-2,4,6,8,10,12,14,16-17,... (13 in all)");
  EXPECT_EQ(NameEveryRank(ranks), "ranks 0-2,4,6,8,10,12,14,16-17,19-20");
}

TEST(TextTest, ClipsBetweenCharacters) {
  EXPECT_EQ(Clip("abc", 3), "abc");
  EXPECT_EQ(Clip("a\xC3\xA9z", 2), "a...");
  EXPECT_EQ(Clip("a\xC3\xA9z", 3), "a\xC3\xA9...");
}

TEST(FindingTextTest, GroupsTheMajorityAndLocatesTheCulprit) {
  const v1::Finding finding = Parse(R"pb(
    kind: FINDING_KIND_STALL
    severity: SEVERITY_WARNING
    summary: "step 7 has waited 12 s for rank 2."
    culprits { rank: 2 host: "node-1" pid: 9 }
    evidence {
      ranks: [ 0, 1, 3 ]
      observation: "backward finished"
    }
    evidence { ranks: 2 observation: "alive\ntrain.py:88\n" }
    evidence { observation: "About no rank." }
    advice: "Look at its input."
  )pb");
  EXPECT_EQ(RenderFinding(finding),
            "[gradsync] warning (stall): step 7 has waited 12 s for rank 2.\n"
            "[gradsync]   ranks 0-1,3: backward finished\n"
            "[gradsync]   rank 2 (node-1, pid 9): alive\n"
            "[gradsync]     train.py:88\n"
            "[gradsync]   About no rank.\n"
            "[gradsync]   Look at its input.\n");
}

TEST(FindingTextTest, LeavesOutWhatIsUnknown) {
  const v1::Finding finding = Parse(R"pb(
    kind: FINDING_KIND_RANK_DIED
    severity: SEVERITY_STOP
    summary: "gone."
    culprits { rank: 0 }
    culprits { rank: 1 host: "a" }
    evidence { ranks: 0 observation: "x" }
    evidence { ranks: 1 observation: "y" }
  )pb");
  EXPECT_EQ(RenderFinding(finding, ""), "error (rank-died): gone.\n  rank 0: x\n  rank 1 (a): y\n");
}

TEST(FindingTextTest, EscapesWhatChangesTheDirectionOfText) {
  const v1::Finding finding = Parse(R"pb(
    kind: FINDING_KIND_STALL
    severity: SEVERITY_NOTE
    summary: "a\u202eb\u2066c\u200fd\u061ce\u2028f\u2026"
  )pb");
  EXPECT_EQ(RenderFinding(finding, ""), R"(note (stall): a\u202eb\u2066c\u200fd\u061ce\u2028f)"
                                        "\xE2\x80\xA6\n");
}

TEST(FindingTextTest, EscapesControlCharacters) {
  const v1::Finding finding = Parse(R"pb(
    kind: FINDING_KIND_BYPASS
    severity: SEVERITY_NOTE
    summary: "a\nb\033[2J\u009b\u00e9"
    culprits { rank: 0 host: "h\r" }
    evidence { ranks: 0 observation: "\177" }
  )pb");
  EXPECT_EQ(RenderFinding(finding, "> "),
            "> note (bypass): a\\nb\\x1b[2J\\x9b\xC3\xA9\n>   rank 0 (h\\x0d): \\x7f\n");
}

TEST(FindingTextTest, NamesEveryKind) {
  for (int kind = 1; kind <= v1::FindingKind_MAX; ++kind) {
    EXPECT_NE(KindName(static_cast<v1::FindingKind>(kind)), "unknown") << kind;
  }
  EXPECT_EQ(KindName(static_cast<v1::FindingKind>(999)), "unknown");
}

}  // namespace
}  // namespace gradsync
