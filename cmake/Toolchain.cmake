# Compiler settings shared by every target.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)  # Libraries outside the system's folders are still found.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Headers take most of the compile time, so files are compiled in batches. The names in a target's
# unnamed namespaces must therefore differ.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 14)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

if(GRADSYNC_SANITIZE OR GRADSYNC_TSAN)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  if(GRADSYNC_TSAN)
    set(sanitizers -fsanitize=thread)
  elseif(GRADSYNC_FUZZ)
    # Traced comparisons would bring addresses into the inputs, and a seed would not repeat a run.
    list(APPEND sanitizers -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp)
  endif()
  # Line tables without optimisation: readable reports at the lowest compile time.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O0;-g1;-D_GLIBCXX_ASSERTIONS>")
  add_link_options(${sanitizers})
endif()

# gradsync_library(<name> SOURCES <files>... [PUBLIC <targets>...] [PRIVATE <targets>...])
# A static library whose headers are included by their path from the repository's root.
function(gradsync_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(${name} STATIC ${arg_SOURCES})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()
