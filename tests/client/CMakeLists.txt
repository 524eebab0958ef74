add_subdirectory(transport)

if(GRADSYNC_SERVER)
  gradsync_test(client_test SOURCES overlap_test.cc trainer_test.cc worker_test.cc
    LIBRARIES gradsync_client)
  target_compile_definitions(client_test PRIVATE
    GRADSYNCD="$<TARGET_FILE:gradsyncd>" CPP_TRAINER="$<TARGET_FILE:cpp_trainer>")
  add_dependencies(client_test gradsyncd cpp_trainer)
endif()
