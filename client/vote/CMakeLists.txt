# The vote, by which the ranks decide each operation among themselves. vote.proto describes it.
#   rules/  The pure rules: ballots, verdicts and plans.
#   net/    The sockets between ranks.
# voter.h is one member's state machine, and vote_node.h is the entry point.
gradsync_library(gradsync_vote
  SOURCES
    rules/agreed_sets.cc rules/ballot.cc rules/claims.cc rules/decider.cc rules/planner.cc
    rules/set_tally.cc rules/step_decider.cc rules/usage.cc
    net/connection.cc net/frames.cc net/links.cc net/sockets.cc
    router.cc vote_node.cc voter.cc
  PUBLIC gradsync_common gradsync_client_base absl::function_ref)
