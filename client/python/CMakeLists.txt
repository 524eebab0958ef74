find_package(nanobind CONFIG REQUIRED)

# The domain keeps other nanobind modules, which use another C++ runtime, from sharing state with it.
nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN gradsync
  native/borrowed_gradients.cc native/coordinator_bindings.cc native/diagnosis_bindings.cc
  native/hook_bindings.cc native/mailbox.cc native/model_snapshot.cc native/module.cc
  native/process_group.cc native/reducer_bindings.cc native/stack_text.cc native/step_bindings.cc
  native/watch_bindings.cc)
target_include_directories(_native SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(_native PRIVATE gradsync_client)

# Nothing but the init function is exported, so our gRPC never meets grpcio's.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL LINKER:--version-script=${exports})
set_property(TARGET _native APPEND PROPERTY LINK_DEPENDS ${exports})

install(TARGETS _native LIBRARY DESTINATION gradsync)
