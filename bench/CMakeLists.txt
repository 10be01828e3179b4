file(GLOB sources CONFIGURE_DEPENDS native/*.cc)
add_executable(load ${sources})
target_link_libraries(load PRIVATE regatta_worker)
set_target_properties(load PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
