add_subdirectory(core)

# Each folder may use the core and the folders above it, except that os and flags use no other
# folder, rpc and web do not use each other, and only daemon uses rpc.
add_subdirectory(os)
add_subdirectory(flags)
add_subdirectory(history)
add_subdirectory(service)
add_subdirectory(rpc)
add_subdirectory(web)
add_subdirectory(daemon)
add_subdirectory(ctl)

if(GRADSYNC_PYTHON)
  install(TARGETS gradsyncd gradsyncctl RUNTIME DESTINATION gradsync/bin)
else()
  install(TARGETS gradsyncd gradsyncctl)
endif()
