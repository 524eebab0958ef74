#include "client/reduce/hook_carrier.h"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/reduce/models.h"

namespace gradsync::internal {
namespace {

// A test double for the framework's side of a hook. It logs the calls that it gets.
class HookDouble final : public CommHook {
 public:
  HookDouble(std::vector<std::string>& log, const bool& in_join) : log_(log), in_join_(in_join) {}

  absl::Status Call(std::size_t position, bool is_last, std::span<const std::uint32_t> parameters,
                    bool is_zeros) override {
    log_.push_back(absl::StrCat(position, ": ", absl::StrJoin(parameters, ","),
                                is_last ? " last" : "", is_zeros ? " zeros" : ""));
    return absl::OkStatus();
  }
  absl::StatusOr<bool> IsBusy() override { return false; }
  absl::Status AwaitIdle() override { return absl::OkStatus(); }
  absl::Status Collect(std::size_t bucket_count, std::string_view /*used*/, double scale) override {
    log_.push_back(absl::StrCat("collect ", bucket_count, " times ", scale));
    return absl::OkStatus();
  }
  absl::StatusOr<ParameterOrders> Orders() override { return ParameterOrders{.arrived = {1, 0}}; }
  absl::StatusOr<bool> IsInJoin() override { return in_join_; }

 private:
  std::vector<std::string>& log_;
  const bool& in_join_;
};

class HookCarrierTest : public testing::Test {
 protected:
  HookCarrierTest() {
    parameters_.mutable_averaging()->set_hook("compress");
    verdict_.set_divisor(2);
  }

  HookCarrier MakeCarrier(bool is_stateless) {
    return {std::make_unique<HookDouble>(log_, in_join_), {.limits = {1}}, is_stateless};
  }

  // Finishes a step as the first of two members.
  absl::Status Finish(HookCarrier& carrier, const Indices& used, std::size_t launched,
                      bool is_zeros = false) {
    log_.clear();
    const auto share_first = [this](std::string value) {
      ++exchanges_;
      return value;
    };
    return carrier.Finish(
        {parameters_, verdict_, BitmapOf(used), launched, is_zeros, 0, 2, share_first});
  }

  v1::Parameters parameters_ = ParametersOf({{"a"}, {"b"}, {"c"}});
  v1::SetVerdict verdict_;
  std::vector<std::string> log_;
  bool in_join_ = false;
  int exchanges_ = 0;
};

TEST_F(HookCarrierTest, AfterTheVerdictOnlyNewAndLateBucketsAreLaunched) {
  HookCarrier carrier = MakeCarrier(/*is_stateless=*/true);
  ASSERT_TRUE(Finish(carrier, {0, 1}, 0).ok());
  EXPECT_THAT(log_, testing::ElementsAre("0: 1", "1: 0 last", "collect 2 times 1"));
  ASSERT_TRUE(Finish(carrier, {0, 1}, 2).ok());
  EXPECT_THAT(log_, testing::ElementsAre("collect 2 times 1"));
  EXPECT_EQ(exchanges_, 1);

  verdict_.set_late(BitmapOf({1}));
  verdict_.set_divisor(1);
  ASSERT_TRUE(Finish(carrier, {0, 1, 2}, 2, /*is_zeros=*/true).ok());
  EXPECT_THAT(log_, testing::ElementsAre("0: 1 zeros", "2: 2 last zeros", "collect 3 times 2"));
}

TEST_F(HookCarrierTest, OnlyAStatelessHookOutsideJoinPrecedesTheReport) {
  EXPECT_FALSE(*MakeCarrier(/*is_stateless=*/false).PrecedesReport());
  HookCarrier carrier = MakeCarrier(/*is_stateless=*/true);
  EXPECT_TRUE(*carrier.CanOverlap());
  carrier.StopOverlapping();
  EXPECT_FALSE(*carrier.CanOverlap());
  EXPECT_TRUE(*carrier.PrecedesReport());
  in_join_ = true;
  EXPECT_FALSE(*carrier.PrecedesReport());
}

TEST_F(HookCarrierTest, OnlyAStatelessHookSurvivesTheRemovalOfAParameter) {
  HookCarrier stateless = MakeCarrier(/*is_stateless=*/true);
  HookCarrier stateful = MakeCarrier(/*is_stateless=*/false);
  for (HookCarrier* carrier : {&stateless, &stateful}) {
    ASSERT_TRUE(Finish(*carrier, {0, 1}, 0).ok());
    carrier->NoteRedeclaration();
  }
  parameters_.mutable_specs()->DeleteSubrange(0, 1);
  ASSERT_TRUE(Finish(stateless, {0}, 0).ok());
  EXPECT_THAT(log_, testing::ElementsAre("0: 0 last", "collect 1 times 1"));
  EXPECT_THAT(std::string(Finish(stateful, {0}, 0).message()),
              testing::StartsWith("a was removed, resized or converted, but the hook compress"));
}

}  // namespace
}  // namespace gradsync::internal
