// Builds the plans, declarations and bitmaps that the tests of client/reduce need.
#ifndef GRADSYNC_TESTS_CLIENT_REDUCE_MODELS_H_
#define GRADSYNC_TESTS_CLIENT_REDUCE_MODELS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "common/bitmap.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync::internal {

using Indices = std::vector<std::uint32_t>;

struct TestParameter {
  std::string name;
  std::int64_t size = 1;
  v1::DataType dtype = v1::DATA_TYPE_FLOAT32;
};

inline v1::Parameters ParametersOf(const std::vector<TestParameter>& sorted) {
  v1::Parameters parameters;
  for (const TestParameter& parameter : sorted) {
    v1::TensorSpec& spec = *parameters.add_specs();
    spec.set_name(parameter.name);
    spec.set_dtype(parameter.dtype);
    spec.mutable_shape()->add_sizes(parameter.size);
  }
  return parameters;
}

inline std::string BitmapOf(const Indices& indices) {
  std::string bitmap;
  for (const std::uint32_t index : indices) SetBit(bitmap, index);
  return bitmap;
}

inline void AddBucket(v1::Plan& plan, v1::Launch launch, const Indices& parameters) {
  v1::Bucket& bucket = *plan.add_buckets();
  bucket.set_launch(launch);
  bucket.mutable_parameters()->Add(parameters.begin(), parameters.end());
}

inline std::vector<Indices> BucketsOf(const v1::Plan& plan) {
  std::vector<Indices> buckets;
  for (const v1::Bucket& bucket : plan.buckets()) {
    buckets.emplace_back(bucket.parameters().begin(), bucket.parameters().end());
  }
  return buckets;
}

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_REDUCE_MODELS_H_
