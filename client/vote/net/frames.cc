#include "client/vote/net/frames.h"

#include <google/protobuf/io/coded_stream.h>

#include <cstdint>

#include <tuple>

#include "common/validation.h"

namespace gradsync::internal {
namespace {

constexpr std::size_t kHeaderBytes = sizeof(std::uint32_t);

}  // namespace

std::string EncodeFrame(const v1::Frame& frame) {
  std::string bytes(kHeaderBytes, 0);
  std::ignore = frame.AppendToString(&bytes);
  std::ignore = google::protobuf::io::CodedOutputStream::WriteLittleEndian32ToArray(
      bytes.size() - kHeaderBytes, reinterpret_cast<std::uint8_t*>(bytes.data()));
  return bytes;
}

void FrameReader::Append(std::string_view bytes) {
  bytes_.erase(0, taken_);
  taken_ = 0;
  bytes_.append(bytes);
}

absl::StatusOr<std::optional<v1::Frame>> FrameReader::Next(std::size_t max_bytes) {
  const std::string_view rest = std::string_view(bytes_).substr(taken_);
  if (rest.size() < kHeaderBytes) return std::nullopt;
  std::uint32_t length = 0;
  std::ignore = google::protobuf::io::CodedInputStream::ReadLittleEndian32FromArray(
      reinterpret_cast<const std::uint8_t*>(rest.data()), &length);
  if (length > max_bytes) return Malformed("a frame has ", length, " bytes");
  if (rest.size() - kHeaderBytes < length) return std::nullopt;
  v1::Frame frame;
  if (!frame.ParseFromArray(rest.data() + kHeaderBytes, static_cast<int>(length))) {
    return Malformed("a frame does not parse");
  }
  taken_ += kHeaderBytes + length;
  return frame;
}

}  // namespace gradsync::internal
