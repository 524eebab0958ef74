add_executable(cpp_trainer cpp_trainer.cc)
target_link_libraries(cpp_trainer PRIVATE gradsync::gradsync)
