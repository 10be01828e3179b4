file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX /main.cc$)
add_library(regatta_lighthouse STATIC ${sources})
regatta_compile_by_folder(regatta_lighthouse)
target_link_libraries(regatta_lighthouse PUBLIC regatta_common)

add_executable(lighthouse main.cc)
target_link_libraries(lighthouse PRIVATE regatta_lighthouse)
