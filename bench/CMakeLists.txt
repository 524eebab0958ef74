# Built only when they are named; scripts/bench does so.
function(gradsync_bench name)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.cc)
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

gradsync_bench(straggler_sim gradsync_core)
gradsync_bench(core_scale gradsync_core gradsync_vote)
gradsync_bench(coordinator_load gradsync_grpc_stubs gradsync_vote)
gradsync_bench(vote_scale gradsync_vote)
gradsync_bench(random_votes gradsync_vote)

find_package(MPI QUIET COMPONENTS C)
if(GRADSYNC_CLIENT AND MPI_C_FOUND)
  gradsync_bench(all_reduce gradsync_transport MPI::MPI_C gloo)
  target_compile_definitions(all_reduce PRIVATE OMPI_SKIP_MPICXX)
endif()
