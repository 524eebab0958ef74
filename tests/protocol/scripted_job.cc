#include "tests/protocol/scripted_job.h"

#include <gtest/gtest.h>

#include <numeric>

#include "common/bitmap.h"

namespace gradsync {
namespace {

constexpr int kParameters = 5;

v1::Parameters Declaration() {
  v1::Parameters parameters;
  parameters.set_backend(v1::BACKEND_CPU);
  for (int index = 0; index < kParameters; ++index) {
    v1::TensorSpec& spec = *parameters.add_specs();
    spec.set_name(std::to_string(index));
    spec.set_dtype(v1::DATA_TYPE_FLOAT32);
  }
  return parameters;
}

}  // namespace

ScriptedRank::ScriptedRank(std::uint32_t seed, std::uint32_t rank, std::uint32_t size)
    : rank_(rank), size_(size), own_((seed * 8) + rank) {
  Dice shared(seed);
  Write(shared, size);
}

void ScriptedRank::Write(Dice& shared, std::uint32_t size) {
  script_ = {{Act::kOpen}, {Act::kRegister}};
  if (rank_ < 2) script_.push_back({Act::kOpen, 1});
  for (int line = 0; line < 10; ++line) {
    const std::uint32_t draw = shared.Below(14);
    const std::uint32_t group = shared.Below(2);
    const std::uint32_t chosen = shared.Below(size);
    if (draw < 4) {
      script_.push_back({Act::kStep});
    } else if (draw < 5) {
      script_.push_back({Act::kRedeclare});
    } else if (draw < 6) {
      script_.insert(script_.end(), {{Act::kRelease}, {Act::kRegister}});
    } else if (draw < 8) {
      if (rank_ != chosen) script_.insert(script_.end(), {{Act::kStep}, {Act::kStep}});
      script_.push_back({Act::kJoin});
    } else if (group == 0 || rank_ < 2) {
      script_.push_back({draw < 11   ? Act::kAnnounce
                         : draw < 13 ? Act::kCollective
                                     : Act::kExchange,
                         group});
    }
  }
  if (rank_ < 2) script_.push_back({Act::kClose, 1});
}

v1::Step ScriptedRank::Step(Act act) {
  v1::Step step;
  v1::SetReport& report = *step.add_reports();
  report.set_set(set_);
  report.set_plan_version(plan_version_);
  if (act == Act::kRedeclare) *report.mutable_parameters() = Declaration();
  for (std::uint32_t index = 0; index < kParameters; ++index) {
    if (own_.Percent(10)) SetBit(*report.mutable_late(), index);
    if (!own_.Percent(index * 25)) continue;
    SetBit(*report.mutable_used(), index);
    report.add_arrival_order(index);
  }
  used_ = report.used();
  return step;
}

std::optional<v1::Operation> ScriptedRank::Next(internal::VoteRouter& router) {
  const auto [act, group] = script_[next_++];
  const std::uint32_t handle = group + 1;
  if (act == Act::kOpen) {
    std::vector<std::uint32_t> ranks(group == 0 ? size_ : 2);
    std::iota(ranks.begin(), ranks.end(), 0);
    EXPECT_EQ(router.Open(std::to_string(group), ranks, {}), handle);
  }
  if (act == Act::kRelease) router.ReleaseSet(handle, set_);
  if (act == Act::kClose) router.Release(handle);
  if (act == Act::kOpen || act == Act::kRelease || act == Act::kClose) return std::nullopt;
  v1::Operation operation;
  operation.set_group(handle);
  if (act == Act::kRegister) {
    *operation.mutable_register_set()->mutable_parameters() = Declaration();
    operation.mutable_register_set()->set_bucket_bytes(8);
  } else if (act == Act::kJoin) {
    operation.mutable_follow();
    used_.clear();
  } else if (act == Act::kAnnounce || act == Act::kCollective) {
    operation.mutable_framework_collective()->set_blocking(act == Act::kCollective &&
                                                           own_.Percent(70));
  } else if (act == Act::kExchange) {
    operation.mutable_exchange()->set_value(std::to_string(own_.Below(1000)));
  } else {
    *operation.mutable_step() = Step(act);
  }
  return operation;
}

void ScriptedRank::OnAnswer(const v1::Answer& answer) {
  const auto [act, group] = script_[next_ - 1];
  if (act == Act::kCollective) {
    EXPECT_TRUE(answer.has_matched());
    return;
  }
  if (answer.has_registered()) {
    EXPECT_EQ(answer.registered().set(), ++set_);
    plan_version_ = answer.registered().plan().version();
    steps_ = 0;
  }
  for (const v1::SetVerdict& verdict : answer.verdict().sets()) {
    EXPECT_EQ(verdict.step(), steps_++);
    RemoveBits(used_, verdict.used());
    EXPECT_FALSE(AnyBit(used_)) << "the verdict is not of this rank's report";
    if (verdict.has_redeclared()) plan_version_ = verdict.redeclared().plan().version();
    if (verdict.has_next_plan()) plan_version_ = verdict.next_plan().version();
    if (act == Act::kJoin) --next_;
  }
  answers_[group].push_back(answer.SerializeAsString());
}

void ExpectOneHistory(const std::vector<ScriptedRank>& ranks) {
  for (std::size_t rank = 1; rank < ranks.size(); ++rank) {
    EXPECT_EQ(ranks[rank].answers().at(0), ranks[0].answers().at(0)) << "rank " << rank;
  }
  EXPECT_EQ(ranks[1].answers(), ranks[0].answers());
}

}  // namespace gradsync
