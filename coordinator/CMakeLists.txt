file(GLOB_RECURSE sources CONFIGURE_DEPENDS */*.cc)
add_library(regatta_coordinator STATIC ${sources})
target_link_libraries(regatta_coordinator
  PUBLIC regatta_lighthouse PRIVATE Eigen3::Eigen SQLite3::SQLite3)
# These loops run over every value of every update.
set_source_files_properties(aggregation/aggregators.cc aggregation/mix.cc PROPERTIES COMPILE_OPTIONS -O3)

add_executable(coordinator main.cc)
target_link_libraries(coordinator PRIVATE regatta_coordinator)
