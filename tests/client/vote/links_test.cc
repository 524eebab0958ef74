// Tests the vote's connections with real sockets, all on one thread.
#include "client/vote/net/links.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/protocol.h"
#include "tests/dice.h"

namespace gradsync::internal {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;

class LinksTest : public testing::Test {
 protected:
  LinksTest() { EXPECT_TRUE(address_.ParseFromString(parent_->address())); }

  void ServeUntil(const std::function<bool()>& is_done) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    while (!is_done()) {
      ASSERT_LT(std::chrono::steady_clock::now(), deadline);
      parent_->Serve(parent_->Wait({}), at_parent_);
      child_->Serve(child_->Wait({}), at_child_);
    }
  }

  static std::string FrameWith(const std::string& text) {
    v1::Frame frame;
    frame.mutable_lookup()->set_address(text);
    return EncodeFrame(frame);
  }

  // Has the child send `text` to the parent at `address_`.
  void SendUp(const std::string& text) {
    child_->Send({0, true}, FrameWith(text));
    child_->Connect(0, address_.SerializeAsString(), at_child_);
  }

  // Connects to the parent without Links, and writes `bytes`.
  std::unique_ptr<Socket> DialWith(const std::string& bytes) {
    std::unique_ptr<Socket> socket = Dial(address_, "").value();
    EXPECT_EQ(send(socket->descriptor(), bytes.data(), bytes.size(), 0), bytes.size());
    return socket;
  }

  // Returns all that the parent writes to `socket` before it closes that.
  std::string ReadToEnd(const Socket& socket) {
    std::string bytes;
    ServeUntil([&] {
      char byte = 0;
      const ssize_t count = recv(socket.descriptor(), &byte, 1, 0);
      if (count > 0) bytes += byte;
      return count == 0 || (count < 0 && errno != EAGAIN);
    });
    return bytes;
  }

  static std::string Greeting(const std::string& key, std::uint32_t rank = 1,
                              std::uint32_t version = kProtocolVersion) {
    v1::Frame frame;
    frame.mutable_greeting()->set_protocol_version(version);
    frame.mutable_greeting()->set_rank(rank);
    frame.mutable_greeting()->set_key(key);
    return EncodeFrame(frame);
  }

  std::unique_ptr<Links> parent_ = Links::Open(0, 2, /*one_node=*/false).value();
  std::unique_ptr<Links> child_ = Links::Open(1, 2, /*one_node=*/true).value();
  v1::VoteAddress address_;
  std::vector<LinkEvent> at_parent_;
  std::vector<LinkEvent> at_child_;
};

TEST_F(LinksTest, RankOfOneNodeListensOnNoPort) {
  ASSERT_TRUE(address_.ParseFromString(child_->address()));
  EXPECT_EQ(address_.port(), 0);
  EXPECT_THAT(address_.hosts(), IsEmpty());
}

TEST_F(LinksTest, FramesLargerThanASocketsBufferComeWholeAndBeforeTheEnd) {
  const std::string large(4 << 20, 'x');
  parent_->Send({1, false}, FrameWith("early"));
  SendUp(large);
  ServeUntil([&] { return !at_parent_.empty() && !at_child_.empty(); });
  EXPECT_EQ(std::get<v1::Frame>(at_parent_[0].what).lookup().address(), large);
  EXPECT_EQ(std::get<v1::Frame>(at_child_[0].what).lookup().address(), "early");

  child_->Send({0, true}, FrameWith("last"));
  child_->Close();
  parent_->Send({1, false}, FrameWith("unread"));
  ServeUntil([&] { return parent_->loss({1, false}) != nullptr; });
  EXPECT_EQ(std::get<v1::Frame>(at_parent_.at(1).what).lookup().address(), "last");
  EXPECT_EQ(parent_->loss({1, false})->reason, v1::REFUSAL_REASON_MEMBER_DIED);
}

TEST_F(LinksTest, ChildOnAnotherHostTakesTheFirstRouteThatWorks) {
  address_.set_network("elsewhere");
  address_.clear_hosts();
  for (const char* host : {"no address", "127.0.0.1"}) address_.add_hosts(host);
  SendUp("hello");
  ServeUntil([&] { return !at_parent_.empty(); });
  EXPECT_EQ(std::get<v1::Frame>(at_parent_[0].what).lookup().address(), "hello");
}

TEST_F(LinksTest, ParentThatCannotBeReachedIsNamedWithEachRoutesError) {
  address_.set_network("elsewhere");
  address_.clear_hosts();
  address_.add_hosts("127.0.0.1");
  parent_->Close();
  SendUp("hello");
  ServeUntil([&] { return !at_child_.empty(); });
  const Loss& loss = std::get<Loss>(at_child_[0].what);
  EXPECT_EQ(loss.reason, v1::REFUSAL_REASON_MEMBER_UNREACHABLE);
  EXPECT_THAT(loss.detail, HasSubstr("127.0.0.1: Connection refused"));
}

TEST_F(LinksTest, ChildTrustsNoParentThatLacksTheKey) {
  address_.set_parent_key("another");
  parent_->Send({1, false}, FrameWith("forged"));
  SendUp("hello");
  ServeUntil([&] { return !at_child_.empty(); });
  EXPECT_EQ(std::get<Loss>(at_child_[0].what).reason, v1::REFUSAL_REASON_MEMBER_UNREACHABLE);
}

TEST_F(LinksTest, StrangersAreToldNothingAndKeepNoChildOut) {
  Dice dice(1);
  std::string noise(300, 0);
  for (char& byte : noise) byte = static_cast<char>(dice.Below(256));
  for (const std::string& bytes :
       {Greeting("wrong") + FrameWith("forged"), Greeting(""), Greeting(address_.parent_key()),
        Greeting(address_.child_key(), /*rank=*/2), FrameWith("forged"), noise,
        std::string("GET / HTTP/1.1\r\n\r\n")}) {
    EXPECT_EQ(ReadToEnd(*DialWith(bytes)), "");
  }
  std::vector<std::unique_ptr<Socket>> mute(200);
  for (auto& socket : mute) socket = DialWith("");
  EXPECT_EQ(ReadToEnd(*mute.front()), "");
  EXPECT_THAT(at_parent_, IsEmpty());

  SendUp("hello");
  ServeUntil([&] { return !at_parent_.empty(); });
  EXPECT_EQ(std::get<v1::Frame>(at_parent_[0].what).lookup().address(), "hello");
}

TEST_F(LinksTest, ChildOfAnotherVersionIsToldTheParentsAndNotAdmitted) {
  const auto socket = DialWith(Greeting(address_.child_key(), 1, 99) + FrameWith("new"));
  EXPECT_EQ(ReadToEnd(*socket), Greeting(address_.parent_key(), 0));
  EXPECT_THAT(at_parent_, IsEmpty());
}

TEST_F(LinksTest, BadBytesFromAChildEndOnlyItsConnection) {
  ReadToEnd(*DialWith(Greeting(address_.child_key()) + "\xff\xff\xff\xff"));
  EXPECT_EQ(std::get<Loss>(at_parent_.at(0).what).reason, v1::REFUSAL_REASON_PROTOCOL_ERROR);
}

}  // namespace
}  // namespace gradsync::internal
