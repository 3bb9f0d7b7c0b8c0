cmake_minimum_required(VERSION 3.22)
project(penstock VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Language-model inference engine for CPUs and GPUs")

option(PENSTOCK_TESTS "Build the tests" OFF)
option(PENSTOCK_WERROR "Treat compiler warnings as errors" OFF)
option(PENSTOCK_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(PENSTOCK_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(PENSTOCK_PORTABLE_SYSTEM "Do without the calls that only Linux has, even on Linux" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# No contraction: where a sum rounds is part of the promise of the same tokens, so it is the
# source's choice and never the optimiser's.
set(host_flags -Wall -Wextra -Wshadow -Wvla -ffp-contract=off -fno-math-errno)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND host_flags -fsigned-char) # as on x86-64
  # GCC's first scheduler moves loads far ahead, which pushes the kernels' sums out of registers.
  set(neon_flags $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  set(neon src/backends/cpu/set_neon)
  set_property(SOURCE ${neon}.c PROPERTY COMPILE_OPTIONS ${neon_flags})
  set_property(SOURCE ${neon}_dotprod.c PROPERTY COMPILE_OPTIONS ${neon_flags}
               -march=armv8.2-a+dotprod)
  set_property(SOURCE ${neon}_i8mm.c PROPERTY COMPILE_OPTIONS ${neon_flags}
               -march=armv8.2-a+dotprod+i8mm)
endif()
if(PENSTOCK_WERROR)
  list(APPEND host_flags -Werror)
endif()
if(PENSTOCK_SANITIZE)
  list(APPEND host_flags -g1 -fno-omit-frame-pointer -fsanitize=address,undefined
       -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
  # In the kernels these cost the most, and AddressSanitizer sees the same faults.
  set(kernel_sanitizer_flags -fno-sanitize=null,object-size,pointer-overflow)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${host_flags}>"
                    "$<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes;-Wmissing-prototypes>")
add_compile_definitions(_GNU_SOURCE)
include_directories(include src)

include(cmake/dependencies.cmake)
include(cmake/gpu.cmake)
include(cmake/public_library.cmake)

file(GLOB library_sources CONFIGURE_DEPENDS
     src/base/*.c src/format/*.c src/text/*.c src/text/*/*.c src/plan/*.c src/models/*.c
     src/backends/*.c src/backends/ref/*.c src/backends/cpu/*.c src/cache/*.c src/engine/*.c
     src/measure/*.c src/measure/*/*.c src/format/*/*.c src/models/*/*.c src/backends/sampler/*.c
     src/engine/*/*.c)
if(PENSTOCK_PORTABLE_SYSTEM OR NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  list(FILTER library_sources EXCLUDE REGEX "/system_linux.c$")
else()
  list(FILTER library_sources EXCLUDE REGEX "/system_portable.c$")
endif()
if(PENSTOCK_SANITIZE)
  # Instrumented, the unrolled kernels take half as long again to compile at -O2.
  file(GLOB kernel_sets src/backends/cpu/set_*.c)
  set_property(SOURCE ${kernel_sets} APPEND PROPERTY COMPILE_OPTIONS "-O1;${kernel_sanitizer_flags}")
  file(GLOB ref_sources src/backends/ref/*.c)
  set_property(SOURCE ${ref_sources} APPEND PROPERTY COMPILE_OPTIONS ${kernel_sanitizer_flags})
endif()
add_library(penstock_objects OBJECT ${library_sources})
target_link_libraries(penstock_objects PUBLIC ${library_dependencies})
if(PENSTOCK_SANITIZE_THREADS)
  if(PENSTOCK_SANITIZE)
    message(FATAL_ERROR "PENSTOCK_SANITIZE and PENSTOCK_SANITIZE_THREADS need a build each")
  endif()
  # Instrumented, the SIMD sets take minutes to compile. The portable set shares their source.
  set(thread_flags -O1 -g1 -fsanitize=thread)
  set(instrumented ${library_sources})
  list(FILTER instrumented EXCLUDE REGEX "/set_(avx|neon)[^/]*$")
  set_property(SOURCE ${instrumented} APPEND PROPERTY COMPILE_OPTIONS ${thread_flags})
  add_compile_options(${thread_flags}) # for the targets below
  add_link_options(-fsanitize=thread)
endif()

# The program and the tests link the archive, which also has the internal functions.
add_library(penstock_static STATIC ${gpu_objects})
target_link_libraries(penstock_static PUBLIC penstock_objects)
add_library(penstock_shared SHARED ${gpu_objects})
target_link_libraries(penstock_shared PRIVATE penstock_objects)
set_target_properties(penstock_static PROPERTIES OUTPUT_NAME penstock)
make_public_library(penstock_shared)

# The server is the program's, so that libpenstock needs no libevent.
file(GLOB server_sources CONFIGURE_DEPENDS src/server/*.c src/server/*/*.c)
add_library(penstock_server STATIC ${server_sources})
target_link_libraries(penstock_server PUBLIC penstock_static ${server_dependencies})
target_compile_definitions(penstock_server PUBLIC PS_VERSION="${PROJECT_VERSION}")
include(cmake/page.cmake)

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(penstock ${cli_sources})
target_link_libraries(penstock PRIVATE penstock_server ${cli_dependencies})

include(cmake/install.cmake)
include(cmake/package.cmake)

if(PENSTOCK_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
