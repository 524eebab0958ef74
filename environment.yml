# What building gradsync needs, from conda-forge, for a machine on which you have no root.
# requirements/debian.txt is the same list for Debian and Ubuntu.
name: gradsync
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.10
  - pip
  - cmake>=3.25
  - ninja
  - pkg-config
  # The newest compiler that CUDA 12 takes. What it builds runs on glibc 2.28 and later.
  - gcc_linux-64=14
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  # Kernels built with CUDA 12 also run on the drivers of later versions, but not the reverse.
  - cuda-nvcc=12.9
  - cuda-cudart-static
  - cli11
  - libabseil
  - libevent
  - libgrpc
  - libhwy
  - libprotobuf
  - libsqlite
  - openssl
  - prometheus-cpp
  - spdlog
  - xxhash
