// Whether the members of a group are at the same operation, with the same model. The vote has
// decided that by digests; the coordinator compares the operations themselves, to say how they
// differ.
#ifndef GRADSYNC_SERVER_CORE_STATE_MATCHING_H_
#define GRADSYNC_SERVER_CORE_STATE_MATCHING_H_

#include "common/protocol.h"
#include "gradsync/v1/operation.pb.h"
#include "server/core/state/step_record.h"

namespace gradsync::server {

// A model as one member declares it. Both pointers are borrowed, and never null.
struct DeclaredModel {
  const v1::Parameters* parameters;
  const v1::Buffers* buffers;
};

// Whether two members may share a parameter set: names, shapes, dtypes, the backend and the way of
// averaging agree. Memory layouts may differ.
bool SameModel(const v1::Register& a, const v1::Register& b);

// The model that a member has in a step: `agreed`, with whatever its `report` declares anew.
// `report` is null for a member that follows.
DeclaredModel ModelInStep(DeclaredModel agreed, const v1::SetReport* report);

// Whether all members have the same model in this step.
bool DeclarationsAgree(DeclaredModel agreed, Reports reports);

// Whether two members' operations can have the same sequence number. This is an equivalence, so
// comparing each member with any one other is enough.
//
// What can be judged only once every member has arrived is left out: all steps and follows match,
// whatever their parameter sets, and the sizes of the framework's collectives are not compared. If
// `lenient`, any two of the framework's collectives match. That is for a job whose policy for
// operation-mismatch is to warn or ignore.
bool OperationsMatch(const v1::Operation& a, const v1::Operation& b, bool lenient);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_MATCHING_H_
