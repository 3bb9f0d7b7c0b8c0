# What scripts/test-arm.sh adds to a build, as its CMAKE_PROJECT_INCLUDE. PENSTOCK_TESTS would need
# a C++ compiler for Arm too.

# What the tests spend no time in compiles much sooner without optimisation.
file(GLOB_RECURSE cold_sources src/*.c)
list(FILTER cold_sources EXCLUDE REGEX
     "/src/(backends/|base/pool|format/(block|fp8|random|weight))")
set_property(SOURCE ${cold_sources} APPEND PROPERTY COMPILE_OPTIONS -O0)

function(add_arm_tests)
  add_executable(test_cpu_products tests/c/test_cpu_products.c)
  add_executable(draw_bits tests/drivers/draw_bits.c)
  target_link_libraries(test_cpu_products PRIVATE penstock_static cmocka)
  target_link_libraries(draw_bits PRIVATE penstock_static)
endfunction()
cmake_language(DEFER CALL add_arm_tests)
