#include "client/reduce/model_declaration.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/reduce/models.h"

namespace gradsync::internal {
namespace {

TEST(ModelDeclarationTest, AChangeIsReportedUntilItIsAgreedOrWithdrawn) {
  ModelDeclaration declaration;
  declaration.AgreeOnParameters(ParametersOf({{"a"}}), {});
  ASSERT_TRUE(declaration.DeclareParameters(ParametersOf({{"a"}, {"b"}}), {}).ok());
  v1::SetReport report;
  declaration.AddChanges(report);
  EXPECT_EQ(report.parameters().specs_size(), 2);
  EXPECT_EQ(declaration.agreed().specs_size(), 1);

  ASSERT_TRUE(declaration.DeclareParameters(ParametersOf({{"a"}}), {}).ok());
  EXPECT_FALSE(declaration.has_changed_parameters());
}

TEST(ModelDeclarationTest, AModelMayMoveToAGpuButNotToASecond) {
  ModelDeclaration declaration;
  const v1::Parameters parameters = ParametersOf({{"a"}});
  declaration.AgreeOnParameters(parameters, {});
  ASSERT_TRUE(declaration.DeclareParameters(parameters, {Backend::kNccl, 1}).ok());
  EXPECT_TRUE(declaration.has_changed_parameters());
  declaration.AgreeOnParameters(parameters, declaration.latest_placement());
  EXPECT_TRUE(
      absl::IsUnimplemented(declaration.DeclareParameters(parameters, {Backend::kNccl, 0})));
}

}  // namespace
}  // namespace gradsync::internal
