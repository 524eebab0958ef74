add_executable(core_fuzzer core_fuzzer.cc)
if(GRADSYNC_FUZZ)
  target_link_options(core_fuzzer PRIVATE -fsanitize=fuzzer)
else()
  set_property(TARGET core_fuzzer PROPERTY EXCLUDE_FROM_ALL ON)  # It is there for the linter.
endif()
target_link_libraries(core_fuzzer PRIVATE gradsync_reports GTest::gtest)
