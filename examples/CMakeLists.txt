# Also a project of its own, which uses an installed gradsync.
cmake_minimum_required(VERSION 3.22)
project(gradsync_example CXX)

if(NOT TARGET gradsync::gradsync)
  find_package(gradsync 0.1 REQUIRED)
endif()

add_executable(cpp_trainer cpp_trainer.cc)
target_link_libraries(cpp_trainer PRIVATE gradsync::gradsync)
