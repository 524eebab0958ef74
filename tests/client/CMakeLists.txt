add_subdirectory(transport)
