pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# The back ends' conformance suite. Include it as "support/conformance.h".
file(GLOB support_sources CONFIGURE_DEPENDS c/support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support INTERFACE c)
target_link_libraries(test_support PUBLIC penstock_server)

# c/test_NAME.c is a cmocka program that ctest runs.
file(GLOB unit_tests CONFIGURE_DEPENDS c/test_*.c)
list(FILTER unit_tests EXCLUDE REGEX "/test_gpu.c$")
foreach(source ${unit_tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
target_compile_definitions(test_routing PRIVATE TESTS_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")

# The emulation's objects come before the archive, and so stand in for the program's GPU.
add_executable(test_gpu_emulated c/test_gpu.c $<TARGET_OBJECTS:penstock_gpu_host>)
target_compile_definitions(test_gpu_emulated PRIVATE EMULATED)
target_link_libraries(test_gpu_emulated PRIVATE test_support PkgConfig::CMOCKA stdc++)
add_test(NAME test_gpu_emulated_wave32 COMMAND test_gpu_emulated 32)
add_test(NAME test_gpu_emulated_wave64 COMMAND test_gpu_emulated 64)
if(TARGET penstock_gpu)
  add_executable(test_gpu c/test_gpu.c)
  target_link_libraries(test_gpu PRIVATE test_support PkgConfig::CMOCKA)
  foreach(kernels best portable)
    add_test(NAME test_gpu_${kernels} COMMAND test_gpu ${kernels})
    set_tests_properties(test_gpu_${kernels} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ")
  endforeach()
endif()

# drivers/NAME.c lets the Python tests compare an internal module with its oracle.
file(GLOB drivers CONFIGURE_DEPENDS drivers/*.c)
foreach(source ${drivers})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
endforeach()
target_sources(scripted_server PRIVATE ../src/cli/flags.c)
