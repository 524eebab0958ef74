// Python bindings for CoordinatorClient, GroupClient and PythonMailbox, and for reading settings.
// _native.pyi gives their signatures.
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <optional>
#include <utility>

#include "client/api/environment.h"
#include "client/base/process_owned.h"
#include "client/base/utf8.h"
#include "client/control/coordinator_client.h"
#include "client/control/finding_output.h"
#include "client/control/group_client.h"
#include "client/python/native/bindings.h"
#include "client/python/native/mailbox.h"
#include "client/reduce/group_transport.h"
#include "common/phases.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

using std::chrono::milliseconds;
using Counts = std::vector<std::uint64_t>;

// Runs Python's pending signal handlers, so that Ctrl-C can end a wait in native code. If a handler
// raises, its exception stays pending, and Check() raises it in place of the status returned here.
absl::Status CheckSignals() {
  const nb::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() == 0) return absl::OkStatus();
  return absl::CancelledError("a signal interrupted this rank while it waited for the others");
}

WorkerOptions SettingsFromEnvironment() {
  WorkerOptions options;
  Check(ReadSettings(options));
  return options;
}

// Combines the settings in the environment with `job`, a gradsync._session.job_identity.Job.
WorkerOptions OptionsOf(nb::handle job, int world_size) {
  WorkerOptions options = SettingsFromEnvironment();
  options.coordinator = nb::cast<std::string>(job.attr("coordinator"));
  options.job = nb::cast<std::string>(job.attr("name"));
  options.launch_id = nb::cast<std::uint64_t>(job.attr("launch_id"));
  options.generation = nb::cast<std::uint32_t>(job.attr("generation"));
  options.world_size = world_size;
  // A job that started its own coordinator uses that coordinator's token. The credentials in the
  // environment are for a shared coordinator, which runs apart from any job.
  options.token = nb::cast<std::string>(job.attr("own_token"));
  if (options.token.empty()) Check(ReadCredentials(options));
  return options;
}

void BindValueTypes(nb::module_& module) {
  nb::enum_<v1::Phase>(module, "Phase")
      .value("OTHER", v1::PHASE_OTHER)
      .value("FORWARD", v1::PHASE_FORWARD)
      .value("BACKWARD", v1::PHASE_BACKWARD)
      .value("SYNC", v1::PHASE_SYNC)
      .value("OPTIMIZER", v1::PHASE_OPTIMIZER);
  nb::class_<Finding>(module, "Finding")
      .def_ro("kind", &Finding::kind)
      .def_ro("severity", &Finding::severity)
      .def_ro("summary", &Finding::summary)
      .def_ro("ranks", &Finding::ranks)
      .def_ro("parameters", &Finding::parameters)
      .def_ro("text", &Finding::text)
      .def_ro("spoils_weights", &Finding::spoils_weights)
      .def_ro("job", &Finding::job)
      .def_ro("step", &Finding::step);
  nb::class_<v1::PeerTransfer>(module, "Transfer").doc() =
      "A send or receive that has been announced.";
}

void BindMailbox(nb::module_& module) {
  nb::class_<PythonMailbox>(module, "PythonMailbox")
      .def_static(
          "create",
          [](int signal, int file, std::vector<std::string> libraries) {
            return OwnedByThisProcess(new PythonMailbox(signal, file, std::move(libraries)));
          })
      .def_static("for_findings", [] { return OwnedByThisProcess(new PythonMailbox()); })
      .def("next_finding", &PythonMailbox::NextFinding, nb::call_guard<nb::gil_scoped_release>())
      .def("await_stack_request", &PythonMailbox::AwaitStackRequest,
           nb::call_guard<nb::gil_scoped_release>())
      .def("dump_stack", &PythonMailbox::DumpStack)
      .def("answer", &PythonMailbox::Answer)
      .def("close", &PythonMailbox::Close);
}

void BindSettings(nb::module_& module) {
  module.def("duration_setting", [](const char* variable, milliseconds fallback) {
    return Check(DurationFromEnvironment(variable, fallback));
  });
  module.def("why_unreachable", [](const std::string& address) {
    WorkerOptions options = SettingsFromEnvironment();
    options.coordinator = address;
    Check(ReadCredentials(options));
    return Unlocked([&]() -> absl::StatusOr<std::string> {
      const absl::Status status = DialCoordinator(options, options.connect_timeout).status();
      GRADSYNC_RETURN_IF_ERROR(IsUnreachable(status) ? absl::OkStatus() : status);
      return std::string(status.message());
    });
  });
  module.def("check_settings", [] { Check(CheckFindingsFile(SettingsFromEnvironment())); });
}

void BindCoordinatorClient(nb::module_& module) {
  nb::class_<CoordinatorClient>(module, "CoordinatorClient")
      .def_static("for_rank",
                  [](nb::handle job, int world_size, int rank, milliseconds timeout,
                     PythonMailbox* mailbox) {
                    WorkerOptions options = OptionsOf(job, world_size);
                    options.rank = rank;
                    options.timeout = timeout;
                    options.on_finding = [mailbox](const Finding& found) { mailbox->Post(found); };
                    const Embedding embedding{
                        DialCoordinator, CheckSignals,
                        [mailbox](const auto& request) { return mailbox->Stack(request); },
                        nb::cast<bool>(job.attr("one_node")), /*has_store=*/true};
                    return Unlocked([&] { return CoordinatorClient::ForRank(options, embedding); });
                  })
      .def_static("for_launcher",
                  [](nb::handle job, int world_size, const std::map<int, int>& pids,
                     PythonMailbox* mailbox) {
                    WorkerOptions options = OptionsOf(job, world_size);
                    options.on_finding = [mailbox](const Finding& found) { mailbox->Post(found); };
                    return Unlocked([&] {
                      return CoordinatorClient::ForLauncher(options, pids, DialCoordinator);
                    });
                  })
      .def("vote_address",
           [](CoordinatorClient& client) {
             const std::string address = client.vote().address();
             return nb::bytes(address.data(), address.size());
           })
      .def("link_to_parent",
           [](CoordinatorClient& client) {
             client.vote().With([](VoteRouter& router) { router.LinkToParent(); });
           })
      .def(
          "await_wanted_addresses",
          [](CoordinatorClient& client) { return client.vote().AwaitWantedAddresses(); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("provide_address",
           [](CoordinatorClient& client, std::uint32_t rank, const nb::bytes& address) {
             client.vote().With([&](VoteRouter& router) {
               router.ProvideAddress(rank, {address.c_str(), address.size()});
             });
           })
      .def("enter",
           [](CoordinatorClient& client, v1::Phase phase, Address stream) {
             const auto release = ReleaseIfOnGpu(client);
             return client.activity().Enter(phase, Pointer(stream));
           })
      .def("note_batch",
           [](CoordinatorClient& client, double waited, double needed) {
             const auto from_seconds = [](double seconds) {
               return std::chrono::round<std::chrono::microseconds>(
                   std::chrono::duration<double>(seconds));
             };
             client.activity().NoteBatch(from_seconds(waited), from_seconds(needed));
           })
      .def("note_uneven_load",
           [](CoordinatorClient& client) { client.activity().NoteUnevenLoad(); })
      .def("latest_step",
           [](CoordinatorClient& client) {
             const StepStats latest = client.activity().LatestStep();
             const ByPhase phases = MeasuredPhasesOf(latest.times);
             return nb::make_tuple(latest.steps, std::vector(phases.begin(), phases.end()),
                                   latest.waiting_us, latest.slowest_rank);
           })
      .def("is_coordinator_away", &CoordinatorClient::is_coordinator_away)
      .def("job_has_ranks", &CoordinatorClient::job_has_ranks)
      .def("time_on_gpu", &TimeOnGpu)
      .def("set_concurrent", &CoordinatorClient::SetConcurrent)
      .def("flush", &CoordinatorClient::Flush, nb::call_guard<nb::gil_scoped_release>())
      .def("finding", &CoordinatorClient::stop)
      .def("raise_if_stopped",
           [](const CoordinatorClient& client) {
             if (const absl::Status status = client.status(); absl::IsAborted(status))
               Check(status);
           })
      .def("raise_if_failed", [](const CoordinatorClient& client) { Check(client.status()); })
      .def("has_failed", [](const CoordinatorClient& client) { return !client.status().ok(); })
      .def("await_failure", &CoordinatorClient::AwaitFailure,
           nb::call_guard<nb::gil_scoped_release>())
      .def("explain_failure",
           [](CoordinatorClient& client, const std::string& error, const std::string& call) {
             Unlocked([&] { return client.ExplainFailure(absl::InternalError(error), call); });
           })
      .def("note_data_parallel",
           [](CoordinatorClient& client, std::string_view call_site) {
             v1::AttachRequest request;
             request.mutable_data_parallel_use()->set_call_site(ClipName(call_site));
             client.Send(std::move(request));
           })
      .def("report_exit",
           [](CoordinatorClient& client, int rank, int exit_code, int signal) {
             v1::AttachRequest request;
             request.mutable_rank_exit()->set_rank(rank);
             request.mutable_rank_exit()->set_exit_code(exit_code);
             request.mutable_rank_exit()->set_signal(signal);
             client.Send(std::move(request));
           })
      .def("report_shutdown",
           [](CoordinatorClient& client, int signal) {
             v1::AttachRequest request;
             request.mutable_shutdown()->set_signal(signal);
             client.Send(std::move(request));
           })
      .def("report_recovery",
           [](CoordinatorClient& client, std::string_view summary, std::int64_t resumed_step,
              std::uint64_t lost_ms) {
             v1::AttachRequest request;
             v1::RecoveryReport& report = *request.mutable_recovery();
             report.set_summary(PrintableExcerpt(summary));
             if (resumed_step >= 0) report.set_resumed_step(resumed_step);
             report.set_lost_ms(lost_ms);
             client.Send(std::move(request));
           })
      .def("close", &CoordinatorClient::Close, nb::call_guard<nb::gil_scoped_release>());
}

// Submits a torch.distributed collective as the group's next operation, and returns the number of
// the request, or zero if it has been matched. `call` is a gradsync._compat.c10d_calls.Call. If
// `blocking`, waits until the vote has matched the call with those of the other members.
std::uint64_t Announce(GroupClient& group, nb::handle call, std::string_view call_site,
                       bool blocking) {
  v1::Operation operation;
  v1::FrameworkCollective& collective = *operation.mutable_framework_collective();
  collective.set_description(ClipName(nb::cast<std::string_view>(call.attr("description"))));
  collective.set_call_site(ClipName(call_site));
  collective.set_signature(ClipName(nb::cast<std::string_view>(call.attr("signature"))));
  collective.set_dtype(ClipName(nb::cast<std::string_view>(call.attr("dtype"))));
  for (const auto count : nb::cast<Counts>(call.attr("sends"))) collective.add_sends(count);
  for (const auto count : nb::cast<Counts>(call.attr("receives"))) collective.add_receives(count);
  if (const nb::object shape = call.attr("common_shape"); !shape.is_none()) {
    const auto sizes = nb::cast<std::vector<std::int64_t>>(shape);
    collective.mutable_common_shape()->mutable_sizes()->Add(sizes.begin(), sizes.end());
  }
  collective.set_advice(ClipName(nb::cast<std::string_view>(call.attr("advice"))));
  if (const nb::object contents = call.attr("contents"); !contents.is_none()) {
    *collective.mutable_contents() = nb::cast<const v1::Contents&>(contents);
  }
  collective.set_blocking(blocking);
  if (blocking) {
    Unlocked([&] { return group.Ask(std::move(operation)); });
    return 0;
  }
  if (group.is_far_ahead()) Unlocked([&] { return group.AwaitOthers(); });
  return group.Submit(std::move(operation));
}

void BindGroupClient(nb::module_& module) {
  nb::class_<GroupClient>(module, "Group")
      .def_static("open",
                  [](std::shared_ptr<CoordinatorClient> client, std::string name,
                     std::vector<int> ranks, milliseconds timeout) {
                    return Check(GroupClient::Open(std::move(client), std::move(name),
                                                   std::move(ranks), timeout));
                  })
      .def("set_timeout", &GroupClient::SetTimeout)
      .def("announce", &Announce)
      .def("await_match",
           [](GroupClient& group, std::uint64_t request) {
             Unlocked([&] { return group.AwaitMatch(request); });
           })
      .def(
          "note_transfer",
          [](GroupClient& group, bool send, std::optional<int> peer, std::int64_t tag,
             std::uint64_t bytes, bool exact, std::string_view description,
             std::string_view call_site) {
            v1::PeerTransfer transfer;
            transfer.set_group(group.handle());
            transfer.set_send(send);
            if (peer.has_value()) transfer.set_peer(*peer);
            transfer.set_tag(static_cast<std::uint32_t>(tag));
            transfer.set_bytes(bytes);
            transfer.set_exact(exact);
            transfer.set_description(ClipName(description));
            transfer.set_call_site(ClipName(call_site));
            return group.coordinator()->NoteTransfer(std::move(transfer));
          },
          nb::arg("send"), nb::arg("peer").none(), nb::arg("tag"), nb::arg("size"),
          nb::arg("exact"), nb::arg("description"), nb::arg("call_site"))
      .def(
          "begin_wait",
          [](GroupClient& group, std::string_view description, std::uint64_t request,
             const v1::PeerTransfer* transfer, Address stream) {
            v1::Wait wait = group.WaitFor(description);
            wait.set_request(request);
            if (transfer != nullptr) *wait.mutable_transfer() = *transfer;
            const auto release = ReleaseIfOnGpu(*group.coordinator());
            return group.coordinator()->activity().BeginWait(std::move(wait), Pointer(stream));
          },
          nb::arg("description"), nb::arg("request"), nb::arg("transfer").none(), nb::arg("stream"))
      .def("claim_device",
           [](GroupClient& group, std::string_view gpu, std::string_view description) {
             v1::AttachRequest request;
             request.mutable_device_claim()->set_group(group.handle());
             request.mutable_device_claim()->set_gpu(ClipName(gpu));
             request.mutable_device_claim()->set_description(ClipName(description));
             group.coordinator()->Send(std::move(request));
           });
}

}  // namespace

void BindCoordinator(nb::module_& module) {
  SilenceChannels();
  BindValueTypes(module);
  BindMailbox(module);
  BindSettings(module);
  BindCoordinatorClient(module);
  BindGroupClient(module);
}

}  // namespace gradsync::internal
