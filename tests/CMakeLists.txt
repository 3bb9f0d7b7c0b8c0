pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# The back ends' conformance suite. Include it as "support/conformance.h".
file(GLOB support_sources CONFIGURE_DEPENDS c/support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support INTERFACE c)
target_link_libraries(test_support PUBLIC penstock_static)

# c/test_NAME.c is a cmocka program that ctest runs.
file(GLOB unit_tests CONFIGURE_DEPENDS c/test_*.c)
foreach(source ${unit_tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# drivers/NAME.c lets the Python tests compare an internal module with its oracle.
file(GLOB drivers CONFIGURE_DEPENDS drivers/*.c)
foreach(source ${drivers})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
endforeach()
