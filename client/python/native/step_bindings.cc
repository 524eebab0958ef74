// Binds what concerns all the models in a backward: launch order, the step, and uneven inputs.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <cstdint>
#include <memory>
#include <tuple>
#include <utility>

#include "client/python/native/bindings.h"
#include "client/python/native/lent_memory.h"
#include "client/reduce/aliasing.h"
#include "client/reduce/join.h"
#include "client/reduce/launch_order.h"
#include "client/reduce/step.h"

namespace gradsync::internal {
namespace {

using Reducers = std::vector<std::shared_ptr<Reducer>>;

// A Participant's reducer, role, stream and `leave_divisor`.
using PyParticipant = std::tuple<std::shared_ptr<Reducer>, Role, Address, bool>;

std::vector<Participant> ParticipantsOf(const std::vector<PyParticipant>& given) {
  std::vector<Participant> participants;
  participants.reserve(given.size());
  for (const auto& [reducer, role, stream, leave_divisor] : given) {
    participants.push_back({reducer, role, Pointer(stream), leave_divisor});
  }
  return participants;
}

void TakeStep(const std::vector<PyParticipant>& given, const nb::callable& prepare) {
  const std::vector<Participant> participants = ParticipantsOf(given);
  Unlocked([&] {
    return Step::Take(participants,
                      [&](std::size_t position) { return CallPython([&] { prepare(position); }); });
  });
  LentMemory::Collect();
}

std::vector<GradientId> AliasedGradients(const std::vector<Reducer*>& reducers) {
  std::vector<GradientSpan> spans;
  for (std::size_t position = 0; position < reducers.size(); ++position) {
    Reducer& reducer = *reducers[position];
    AddSpans(position, reducer.declaration().latest(), reducer.backward(), spans);
  }
  return FindAliased(std::move(spans));
}

// `follower` is a Follower of _ddp/join.py, whose members are read by name. It must outlive the
// result.
JoinOptions JoinOptionsOf(nb::handle follower, Address stream) {
  return {.leave_divisor = nb::cast<bool>(follower.attr("leave_divisor")),
          .refuse_uneven = nb::cast<bool>(follower.attr("refuse_uneven")),
          .stream = Pointer(stream),
          .before_step = [follower]() -> absl::StatusOr<Reducers> {
            Reducers reducers;
            absl::Status status =
                CallPython([&] { reducers = nb::cast<Reducers>(follower.attr("before_step")()); });
            if (!status.ok()) return status;
            return reducers;
          },
          .after_step = [follower] { return CallPython([&] { follower.attr("after_step")(); }); }};
}

}  // namespace

void BindStep(nb::module_& module) {
  // Another thread may hold the order's lock while it waits for the GIL, so no method keeps that.
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<LaunchOrder>(module, "LaunchOrder")
      .def_static("create", [] { return std::make_shared<LaunchOrder>(); })
      .def(
          "begin_backward",
          [](LaunchOrder& self, const std::vector<std::uint32_t>& ids) { self.BeginBackward(ids); },
          unlocked)
      .def("launch_due", [](LaunchOrder& self) { Unlocked([&] { return self.LaunchDue(); }); })
      .def("count_collective", &LaunchOrder::CountCollective, unlocked)
      .def("note_send_or_receive", &LaunchOrder::NoteSendOrReceive, unlocked)
      .def("describe_launches", &LaunchOrder::DescribeLaunches, unlocked)
      .def("abandon_backward", &LaunchOrder::AbandonBackward, unlocked)
      .def_prop_ro("is_open", &LaunchOrder::is_open);

  nb::enum_<Role>(module, "Role").value("STEP", Role::kStep).value("SKIP", Role::kSkip);
  module.def("aliased_gradients", &AliasedGradients);
  module.def("launch_ordered", [](const std::vector<PyParticipant>& given) {
    const std::vector<Participant> participants = ParticipantsOf(given);
    Unlocked([&] { return Step::LaunchOrdered(participants); });
  });
  module.def("take_step", &TakeStep);

  module.def("follow_one_step",
             [](GroupClient& group, nb::handle follower, Address stream, std::uint64_t followed) {
               const JoinOptions options = JoinOptionsOf(follower, stream);
               Unlocked([&] { return FollowOneStep(group, options, followed); });
             });
  module.def("follow_to_the_end",
             [](GroupClient& group, nb::handle follower, Address stream, std::uint64_t followed) {
               const JoinOptions options = JoinOptionsOf(follower, stream);
               return Unlocked([&] { return FollowToTheEnd(group, options, followed); });
             });
}

}  // namespace gradsync::internal
