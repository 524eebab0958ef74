add_subdirectory(transport)

gradsync_test(reduce_test
  SOURCES
    reduce/backward_state_test.cc reduce/bucket_queue_test.cc reduce/hook_carrier_test.cc
    reduce/hook_plan_test.cc reduce/launch_order_test.cc reduce/model_declaration_test.cc
    reduce/aliasing_test.cc
  LIBRARIES gradsync_client)

gradsync_test(vote_test
  SOURCES
    control/backlog_test.cc control/pending_stop_test.cc
    vote/links_test.cc vote/planner_test.cc vote/voter_test.cc
  LIBRARIES gradsync_control)

add_executable(gradsync_client_check ../gpu/client_check.cc)
target_link_libraries(gradsync_client_check PRIVATE gradsync_client)

if(GRADSYNC_SERVER)
  gradsync_test(api_test SOURCES api/trainer_test.cc api/worker_test.cc LIBRARIES gradsync_client)
  target_compile_definitions(api_test PRIVATE
    GRADSYNCD="$<TARGET_FILE:gradsyncd>" CPP_TRAINER="$<TARGET_FILE:cpp_trainer>")
  add_dependencies(api_test gradsyncd cpp_trainer)
endif()
