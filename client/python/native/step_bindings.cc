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

void TakeStep(const std::vector<PyParticipant>& given, const nb::callable& prepare) {
  std::vector<Participant> participants;
  participants.reserve(given.size());
  for (const auto& [reducer, role, stream, leave_divisor] : given) {
    participants.push_back({reducer, role, Pointer(stream), leave_divisor});
  }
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
  nb::class_<LaunchTraits>(module, "LaunchTraits")
      .def(nb::init<>())
      .def("declare", &LaunchTraits::Declare)
      .def_prop_ro("needs_order", &LaunchTraits::needs_order);
  nb::class_<LaunchOrder>(module, "LaunchOrder")
      .def(nb::init<std::vector<std::shared_ptr<LaunchTraits>>>())
      .def("reach", &LaunchOrder::Reach)
      .def("note_collective", &LaunchOrder::NoteCollective)
      .def("may_launch", &LaunchOrder::MayLaunch);

  nb::enum_<Role>(module, "Role").value("STEP", Role::kStep).value("SKIP", Role::kSkip);
  module.def("aliased_gradients", &AliasedGradients);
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
