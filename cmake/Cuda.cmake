# Enables CUDA if GRADSYNC_CUDA is on and there is a usable nvcc. Then it sets GRADSYNC_HAVE_CUDA,
# and NCCL_INCLUDE_DIR if nccl.h is installed.

set(GRADSYNC_HAVE_CUDA OFF CACHE INTERNAL "")
if(NOT GRADSYNC_CUDA)
  return()
endif()

if(CMAKE_CUDA_COMPILER)
  set(nvcc ${CMAKE_CUDA_COMPILER})
elseif(DEFINED ENV{CUDACXX})
  set(nvcc $ENV{CUDACXX})
else()
  find_program(nvcc nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
endif()
if(NOT nvcc)
  message(STATUS "No nvcc: building without GPU support")
  return()
endif()

execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" nvcc_release "${nvcc_banner}")
set(nvcc_version "${CMAKE_MATCH_1}")
if(NOT nvcc_release OR nvcc_version VERSION_LESS 12.0)
  message(WARNING "${nvcc} is not nvcc 12 or newer, which C++20 needs: building without GPU support")
  return()
endif()

# Machine code for each family of GPUs, and PTX for those that come later.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  if(nvcc_version VERSION_LESS 12.8)
    set(CMAKE_CUDA_ARCHITECTURES 70-real 80-real 90)
  elseif(nvcc_version VERSION_LESS 13.0)
    set(CMAKE_CUDA_ARCHITECTURES 70-real 80-real 90 100-real 120-real)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90 100-real 120-real)
  endif()
endif()

set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "CUDA compiler")
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Targets in other directories know nothing of CUDA, so we name the runtime library ourselves.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
# CMake knows this flag only from 3.25.2 on, and Debian 12 has 3.25.1.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)

# Static, because the shared one would have to be installed on hosts that have no GPU.
find_library(CUDART_ARCHIVE libcudart_static.a HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES}
  "${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}" PATH_SUFFIXES lib64 lib REQUIRED)
# Any other folder could hold the headers of another version of CUDA as well.
find_path(NCCL_INCLUDE_DIR nccl.h NO_DEFAULT_PATH
  PATHS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
set(GRADSYNC_HAVE_CUDA ON CACHE INTERNAL "")
