#include "server/core/state/late_gradients.h"

#include <algorithm>
#include <utility>

#include "common/bitmap.h"
#include "common/tensors.h"

namespace gradsync::server {
namespace {

// The parameters for which this member's launched buckets had the wrong values: the gradient
// changed after it had been sent, or was sparse and so was not in the bucket.
std::string Stale(const v1::SetReport& report, const v1::Plan& plan) {
  std::string stale = report.late();
  RemoveBits(stale, report.withheld());
  if (report.sparse().empty()) return stale;
  std::string sparse;
  for (const v1::SparseGradient& rows : report.sparse()) SetBit(sparse, rows.parameter());
  AddBits(stale, InBoth(LaunchedBitmap(plan), sparse));
  return stale;
}

}  // namespace

std::string ReducedBitmap(Reports reports) {
  std::string used;
  std::string dense;
  std::string sparse;
  for (const v1::SetReport* report : reports) {
    if (report == nullptr) continue;
    AddBits(used, report->used());
    AddBits(dense, report->dense());
    for (const v1::SparseGradient& rows : report->sparse()) SetBit(sparse, rows.parameter());
  }
  RemoveBits(sparse, dense);
  RemoveBits(used, sparse);
  return used;
}

LostGradients FindLostGradients(const v1::Parameters& parameters, const v1::Plan& plan,
                                Reports reports) {
  const auto redeclares = [](const v1::SetReport* report) {
    return report != nullptr && report->has_parameters();
  };
  if (!parameters.averaging().in_place() || std::ranges::any_of(reports, redeclares)) return {};
  const std::string reduced = ReducedBitmap(reports);
  LostGradients lost;
  for (std::uint32_t member = 0; member < reports.size(); ++member) {
    if (reports[member] == nullptr) continue;
    std::string stale = Stale(*reports[member], plan);
    KeepBits(stale, reduced);
    if (AnyBit(stale)) lost[member] = std::move(stale);
  }
  return lost;
}

}  // namespace gradsync::server
