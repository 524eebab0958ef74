# The tests in this folder run on every kind of transport, or need none. harness/ has what they
# share, and the other folders mirror client/transport.

gradsync_library(gradsync_kernel_comparison
  SOURCES gpu/kernel_comparison.cc harness/test_tensor.cc
  PUBLIC gradsync_transport)

gradsync_test(transport_test
  SOURCES
    harness/cuda_double.cc harness/doubles_test.cc harness/members.cc harness/nccl_double.cc
    failure_test.cc layout_test.cc non_finite_test.cc transfer_test.cc
    backends/gpu_test.cc gloo/gloo_test.cc gpu/event_timeline_test.cc shm/shm_test.cc
    host/fingerprint_test.cc host/pack_test.cc host/reduce_test.cc host/vector_test.cc
    support/scalar_test.cc ../base/fork_guard_test.cc
  LIBRARIES gradsync_kernel_comparison gradsync_control hwy::hwy)

if(GRADSYNC_HAVE_CUDA)
  add_executable(gradsync_kernel_check gpu/kernel_bandwidth.cc gpu/kernel_check.cc)
  target_include_directories(gradsync_kernel_check SYSTEM
    PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(gradsync_kernel_check PRIVATE gradsync_kernel_comparison)
  add_test(NAME KernelCheck.OnARealGpu COMMAND gradsync_kernel_check)
  set_tests_properties(KernelCheck.OnARealGpu PROPERTIES SKIP_RETURN_CODE 77)

  get_filename_component(cuda_bin ${CMAKE_CUDA_COMPILER} DIRECTORY)
  find_program(CUOBJDUMP cuobjdump HINTS ${cuda_bin})
  if(CUOBJDUMP)
    add_test(NAME Kernels.SpillNoRegisters
      COMMAND ${CUOBJDUMP} --dump-resource-usage $<TARGET_FILE:gradsync_transport>)
    set_tests_properties(Kernels.SpillNoRegisters PROPERTIES
      PASS_REGULAR_EXPRESSION "CopyKernel" FAIL_REGULAR_EXPRESSION "(STACK|LOCAL):[1-9]")
  endif()

  # The transports must never wait for the GPU. The doubles cannot catch a call that does, because
  # they implement only CudaApi, so this looks at the symbols that the library imports.
  add_test(NAME CudaApi.ImportsNoCallThatSynchronises
    COMMAND ${CMAKE_NM} --undefined-only $<TARGET_FILE:gradsync_transport>)
  set_tests_properties(CudaApi.ImportsNoCallThatSynchronises PROPERTIES
    PASS_REGULAR_EXPRESSION " cudaEventQuery\n"
    FAIL_REGULAR_EXPRESSION " cuda([A-Za-z]*Synchronize|Malloc|Free|FreeHost|Mem(cpy|set)[A-Za-z]*)\n")
endif()
