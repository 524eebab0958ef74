#include "server/core/detectors/model_mismatch.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/averaging.h"
#include "common/rank_text.h"
#include "common/tensors.h"
#include "common/text.h"
#include "server/core/findings/evidence.h"
#include "server/core/state/matching.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kMaxVariants = 4;
constexpr std::size_t kMaxTensors = 8;

// Each rank's model.
using Models = std::map<std::uint32_t, DeclaredModel>;

// Where the gradients are, and how they are averaged.
std::string DescribeHandling(const v1::Parameters& parameters) {
  return absl::StrCat(DescribeBackend(parameters.backend()),
                      DescribeAveraging(parameters.averaging()));
}

// Each tensor's description, by name.
std::map<std::string, std::string> DescribeTensors(const DeclaredModel& model) {
  std::map<std::string, std::string> tensors;
  for (const v1::TensorSpec& spec : model.parameters->specs()) {
    tensors[spec.name()] = DescribeTensor(spec.dtype(), spec.shape());
  }
  for (const v1::TensorSpec& spec : model.buffers->specs()) {
    std::string& text = tensors[spec.name()];
    absl::StrAppend(&text, text.empty() ? "" : " and ", "buffer ",
                    DescribeTensor(spec.dtype(), spec.shape()));
  }
  return tensors;
}

// Sorts the ranks by their model. The most common model comes first.
std::vector<Tally::Entry> Variants(const Models& models) {
  Tally tally;
  for (const auto& [rank, model] : models) {
    std::string signature =
        DescribeHandling(*model.parameters) + model.parameters->averaging().hook();
    for (const auto& [name, text] : DescribeTensors(model)) {
      absl::StrAppend(&signature, "/", name.size(), ":", name, text);
    }
    tally.Add(rank, std::move(signature));
  }
  return tally.Entries();
}

// Adds to `finding` the tensors in which the first few `variants` differ, and none that they share.
void AddDifferences(const Models& models, const std::vector<Tally::Entry>& variants,
                    v1::Finding& finding) {
  const std::size_t shown = std::min(variants.size(), kMaxVariants);
  std::vector<std::map<std::string, std::string>> tensors;
  // For each tensor's name, how many variants agree with the first variant.
  std::map<std::string, std::size_t> agreeing;
  for (std::size_t i = 0; i < shown; ++i) {
    tensors.push_back(DescribeTensors(models.at(variants[i].ranks.front())));
    for (const auto& [name, text] : tensors.back()) {
      const auto usual = tensors.front().find(name);
      agreeing[name] += usual != tensors.front().end() && usual->second == text ? 1 : 0;
    }
  }
  std::size_t differing = 0;
  for (const auto& [name, count] : agreeing) {
    if (count != shown && ++differing <= kMaxTensors) finding.add_parameters(name);
  }
  for (std::size_t i = 0; i < shown; ++i) {
    const DeclaredModel& model = models.at(variants[i].ranks.front());
    std::string text = absl::StrCat(Count(model.parameters->specs_size(), "parameter"), " and ",
                                    Count(model.buffers->specs_size(), "buffer"), " ",
                                    DescribeHandling(*model.parameters));
    for (const std::string& name : finding.parameters()) {
      const auto found = tensors[i].find(name);
      absl::StrAppend(&text, "\n", Printable(name), ": ",
                      found == tensors[i].end() ? "absent" : found->second);
    }
    AddEvidence(variants[i].ranks, std::move(text), finding);
  }
  if (differing > kMaxTensors) {
    AddEvidence({}, "Not shown: " + Count(differing - kMaxTensors, "more differing tensor"),
                finding);
  }
  if (variants.size() > shown) {
    AddEvidence({}, "Not shown: " + Count(variants.size() - shown, "more model"), finding);
  }
}

v1::Finding ModelMismatch(const Models& models, const std::string& subject, const Roster& roster) {
  const std::vector<Tally::Entry> variants = Variants(models);
  const Ranks odd = OddRanks(variants);
  v1::Finding finding = NewFinding(v1::FINDING_KIND_MODEL_MISMATCH, v1::SEVERITY_STOP,
                                   absl::StrCat(subject, " differs between ", NameRanks(odd),
                                                " and ", NameRanks(variants.front().ranks), "."),
                                   odd, roster);
  AddDifferences(models, variants, finding);
  return finding;
}

}  // namespace

v1::Finding RegistrationMismatch(const Group& group, const Roster& roster) {
  Models models;
  Ranks absent;
  std::string name;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    if (group.head(member) == nullptr) {
      absent.push_back(group.ranks()[member]);
      continue;
    }
    const v1::Register& registration = *group.head(member)->registration;
    if (models.empty()) name = registration.name();
    models[group.ranks()[member]] = {&registration.parameters(), &registration.buffers()};
  }
  v1::Finding finding = ModelMismatch(models, "the model " + Quote(name), roster);
  std::ranges::sort(absent);
  if (!absent.empty()) AddEvidence(absent, "no model registered yet", finding);
  finding.set_advice(
      "Every rank must build the same model. Look for a size or a layer that depends on the rank "
      "or on its share of the data.");
  return finding;
}

v1::Finding RedeclarationMismatch(const ParameterSet& set, Reports reports, const Group& group,
                                  const Roster& roster) {
  const DeclaredModel agreed{&set.parameters(), &set.buffers()};
  Models models;
  Ranks following;
  for (std::uint32_t member = 0; member < group.size(); ++member) {
    models[group.ranks()[member]] = ModelInStep(agreed, reports[member]);
    if (reports[member] == nullptr) following.push_back(group.ranks()[member]);
  }
  v1::Finding finding = ModelMismatch(
      models, absl::StrCat("at step ", set.steps(), ", the model ", Quote(set.name())), roster);
  std::ranges::sort(following);
  if (!following.empty()) AddEvidence(following, "out of data, inside join()", finding);
  finding.set_advice(
      following.empty()
          ? "The model was changed after wrapping. Make the same change on every rank, before the "
            "same step."
          : "A rank that has run out of data cannot follow a change to the model. Make the change "
            "outside join().");
  return finding;
}

}  // namespace gradsync::server
