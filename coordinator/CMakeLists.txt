file(GLOB_RECURSE sources CONFIGURE_DEPENDS */*.cc)
add_library(regatta_coordinator STATIC ${sources})
regatta_compile_by_folder(regatta_coordinator)
target_link_libraries(regatta_coordinator
  PUBLIC regatta_lighthouse regatta_storage PRIVATE Eigen3::Eigen)
# These loops run over every value of every update.
set_source_files_properties(aggregation/aggregators.cc aggregation/mix.cc aggregation/private_mean.cc
                            PROPERTIES COMPILE_OPTIONS -O3)

# The status page is part of the program.
foreach(name page.html page.css page.js elements.js charts.js cluster.js job.js)
  file(READ service/page/${name} ${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS service/page/${name})
endforeach()
configure_file(service/page/page_files.h.in include/page_files.h @ONLY)
target_include_directories(regatta_coordinator SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)

add_executable(coordinator main.cc)
target_link_libraries(coordinator PRIVATE regatta_coordinator)
