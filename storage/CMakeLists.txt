# Checkpoints and their catalog, for the coordinator and for launches.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(regatta_storage STATIC ${sources})
regatta_compile_by_folder(regatta_storage)
target_link_libraries(regatta_storage PUBLIC regatta_common PRIVATE SQLite3::SQLite3)
