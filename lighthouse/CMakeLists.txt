add_library(regatta_lighthouse STATIC membership.cc service.cc)
target_link_libraries(regatta_lighthouse PUBLIC regatta_common)

add_executable(lighthouse main.cc)
target_link_libraries(lighthouse PRIVATE regatta_lighthouse)
