// Builds the messages that the ranks of a healthy job send to the coordinator. No tensors are
// moved.
#ifndef GRADSYNC_BENCH_SIMULATED_JOB_H_
#define GRADSYNC_BENCH_SIMULATED_JOB_H_

#include <cstdint>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/vote/voter.h"
#include "common/bitmap.h"
#include "common/protocol.h"
#include "gradsync/v1/worker.pb.h"

namespace gradsync {

// All ranks are always at the same operation, so one object keeps the state of them all.
class SimulatedJob {
 public:
  static constexpr int kStepsPerSecond = 10;

  SimulatedJob(std::uint32_t ranks, int parameters) : ranks_(ranks), parameters_(parameters) {
    for (int index = 0; index < parameters; ++index) SetBit(all_, index);
  }

  [[nodiscard]] v1::AttachRequest Hello(std::uint32_t rank) const {
    v1::AttachRequest request;
    v1::Hello& hello = *request.mutable_hello();
    hello.set_protocol_version(kProtocolVersion);
    hello.mutable_job()->set_name("simulated");
    hello.mutable_job()->set_world_size(ranks_);
    hello.mutable_process()->set_rank(rank);
    hello.mutable_process()->set_host(absl::StrCat("node", rank / 8));
    return request;
  }

  static v1::AttachRequest OpenWorld() {
    v1::AttachRequest request;
    request.mutable_open_group()->set_name("world");
    return request;
  }

  static v1::AttachRequest Heartbeat() {
    v1::AttachRequest request;
    request.mutable_heartbeat()->set_phase(v1::PHASE_BACKWARD);
    return request;
  }

  // Registers a model whose parameters have a million elements each.
  [[nodiscard]] v1::AttachRequest Registration() const {
    v1::AttachRequest request = NextOperation();
    v1::Register& registration = *request.mutable_operation()->mutable_register_set();
    registration.set_name("Transformer");
    registration.mutable_parameters()->set_backend(v1::BACKEND_NCCL);
    for (int index = 0; index < parameters_; ++index) {
      v1::TensorSpec& spec = *registration.mutable_parameters()->add_specs();
      spec.set_name(absl::StrFormat("encoder.layers.%05d.attention.weight", index));
      spec.set_dtype(v1::DATA_TYPE_FLOAT32);
      spec.mutable_shape()->mutable_sizes()->Resize(2, 1024);
    }
    return request;
  }

  [[nodiscard]] v1::AttachRequest Step() const {
    v1::AttachRequest request = NextOperation();
    v1::SetReport& report = *request.mutable_operation()->mutable_step()->add_reports();
    report.set_set(1);
    report.set_plan_version(plan_.version());
    report.set_used(all_);
    report.set_dense(all_);
    for (int index = parameters_; wants_order_ && index-- > 0;) report.add_arrival_order(index);
    for (const v1::Bucket& bucket : plan_.buckets()) {
      if (bucket.launch() == v1::LAUNCH_DEFERRED) break;
      report.add_bucket_ready_us(std::uint64_t{400} * report.bucket_ready_us_size());
    }
    report.mutable_times()->set_forward_us(30'000);
    report.mutable_times()->set_backward_us(60'000);
    return request;
  }

  // What member 0 sends when the plan has changed.
  [[nodiscard]] v1::AttachRequest NewPlan() const {
    v1::AttachRequest request;
    request.mutable_new_plan()->set_set(1);
    *request.mutable_new_plan()->mutable_plan() = plan_;
    return request;
  }

  // Takes the registration and the first steps, after which the plan no longer changes, and returns
  // what every rank sends of them.
  v1::AttachRequest Start() {
    v1::AttachRequest request;
    *request.mutable_batch()->add_messages() = OpenWorld();
    Add(Registration(), *request.mutable_batch());
    for (int step = 0; step < 3; ++step) Add(Step(), *request.mutable_batch());
    return request;
  }

  // Takes the steps of one second, and returns the batch that every rank sends of them.
  v1::AttachRequest NextSecond() {
    v1::AttachRequest request;
    v1::Batch& batch = *request.mutable_batch();
    for (int step = kStepsPerSecond; step-- > 0;) {
      v1::AttachRequest message = Step();
      message.set_age_us(step * 1'000'000 / kStepsPerSecond);
      Add(std::move(message), batch);
      if (fingerprint_is_due()) *batch.add_messages() = Fingerprint();
    }
    *batch.add_messages() = Heartbeat();
    batch.add_marks()->set_decided(answers_);
    return request;
  }

  [[nodiscard]] bool fingerprint_is_due() const { return steps() % kStepsPerFingerprint == 1; }

  [[nodiscard]] v1::AttachRequest Fingerprint() const {
    v1::AttachRequest request;
    request.mutable_fingerprint()->set_set(1);
    request.mutable_fingerprint()->set_steps(steps() - 1);
    request.mutable_fingerprint()->mutable_projections()->Resize(parameters_, 0.25);
    request.mutable_fingerprint()->mutable_norms()->Resize(parameters_, 1);
    return request;
  }

  // Moves on to the next operation. Call it with any one rank's answer, once all ranks have sent
  // the present operation.
  void Adopt(const v1::Answer& answer) {
    ++answers_;
    if (answer.has_registered()) plan_ = answer.registered().plan();
    for (const v1::SetVerdict& verdict : answer.verdict().sets()) {
      if (verdict.has_next_plan()) plan_ = verdict.next_plan();
      wants_order_ = verdict.wants_arrival_order();
    }
  }

  [[nodiscard]] std::uint64_t steps() const { return answers_ - 1; }

 private:
  // All ranks report alike, so a vote of one member gives the plans that theirs would.
  void Add(v1::AttachRequest request, v1::Batch& batch) {
    internal::VoteEffects effects;
    voter_.Cast(request.operation(), effects);
    Adopt(effects.decided.at(0).answer);
    *batch.add_messages() = std::move(request);
  }

  [[nodiscard]] v1::AttachRequest NextOperation() const {
    v1::AttachRequest request;
    request.mutable_operation()->set_request(answers_ + 1);
    return request;
  }

  const std::uint32_t ranks_;
  const int parameters_;
  internal::Voter voter_{0, 1, {}};
  std::string all_;
  v1::Plan plan_;
  bool wants_order_ = true;
  std::uint64_t answers_ = 0;
};

}  // namespace gradsync

#endif  // GRADSYNC_BENCH_SIMULATED_JOB_H_
