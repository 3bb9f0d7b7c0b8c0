# Builds the one GPU tree with CUDA, with HIP or for the host, and sets gpu_objects.
set(PENSTOCK_GPU auto CACHE STRING
    "auto (cuda when nvcc is found, else hip when ROCm is), cuda, hip, host or none")
set(PENSTOCK_CUDA_ARCHITECTURES "80;90a" CACHE STRING
    "CUDA targets. The first is also kept as PTX, which the driver compiles for newer cards")
include(${CMAKE_CURRENT_LIST_DIR}/rocm.cmake)

set(gpu_folder ${PROJECT_SOURCE_DIR}/src/backends/gpu)
file(GLOB gpu_c_sources CONFIGURE_DEPENDS ${gpu_folder}/*.c)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${gpu_folder}/kernels/*.cu)

set(gpu ${PENSTOCK_GPU})
if(gpu STREQUAL auto)
  find_program(nvcc nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin PATHS /usr/local/cuda)
  set(gpu none)
  if(nvcc)
    execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE nvcc_version)
    if(nvcc_version MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)
      set(gpu cuda)
      set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "")
    else()
      message(WARNING "${nvcc} is older than CUDA 12, so this build has no GPU support")
    endif()
  endif()
endif()
if(gpu STREQUAL hip OR (PENSTOCK_GPU STREQUAL auto AND gpu STREQUAL none))
  find_rocm()
  if(rocm_root AND NOT rocm_fault)
    set(gpu hip)
    list(JOIN hip_targets "," hip_targets)
    message(NOTICE "Building for ${hip_targets} with the ROCm in ${rocm_root}")
  elseif(gpu STREQUAL hip AND rocm_root)
    message(FATAL_ERROR "The ROCm in ${rocm_root} can't be used: ${rocm_fault}")
  elseif(gpu STREQUAL hip)
    message(FATAL_ERROR "ROCm was not found. Install it, or set ROCM_PATH to its folder.")
  elseif(rocm_root)
    message(WARNING "This build has no GPU support, since the ROCm in ${rocm_root} can't be used: "
                    "${rocm_fault}")
  endif()
endif()
message(STATUS "GPU support: ${gpu}")

# The emulation is what the tests run, whichever GPU the program gets.
if(PENSTOCK_TESTS OR gpu STREQUAL host)
  enable_language(CXX)
  file(GLOB emulator_sources CONFIGURE_DEPENDS ${gpu_folder}/host/*.cpp)
  # A source has one language in a project, so the host compiles a file that includes the kernels.
  foreach(source ${kernel_sources})
    get_filename_component(name ${source} NAME_WE)
    file(CONFIGURE OUTPUT emulated/${name}.cpp CONTENT "#include \"${source}\" // NOLINT\n")
    list(APPEND emulator_sources ${PROJECT_BINARY_DIR}/emulated/${name}.cpp)
  endforeach()
  add_library(penstock_gpu_host OBJECT ${gpu_c_sources} ${emulator_sources})
  set_target_properties(penstock_gpu_host PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
  target_compile_options(penstock_gpu_host PRIVATE -O1 -fno-strict-aliasing -fcf-protection=none
                         -Wno-unknown-pragmas ${kernel_sanitizer_flags})
  set_source_files_properties(${gpu_folder}/host/intrinsics.cpp ${gpu_folder}/host/emulator.cpp
                              PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
endif()

if(gpu STREQUAL cuda)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  find_package(CUDAToolkit 12 REQUIRED)
  add_library(penstock_gpu OBJECT ${gpu_c_sources} ${gpu_folder}/device.cu ${kernel_sources})
  list(GET PENSTOCK_CUDA_ARCHITECTURES 0 oldest)
  # Without -fmad=false the compiler could round one expression differently in two kernels.
  set(cuda_flags -std=c++17 -fmad=false -Xcompiler=-Wall,-fvisibility=hidden
      -gencode=arch=compute_${oldest},code=compute_${oldest})
  foreach(target ${PENSTOCK_CUDA_ARCHITECTURES})
    list(APPEND cuda_flags -gencode=arch=compute_${target},code=sm_${target})
  endforeach()
  if(PENSTOCK_WERROR)
    list(APPEND cuda_flags -Werror=all-warnings)
  endif()
  target_compile_options(penstock_gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
  # The static runtime looks for the driver when it is first used, so the program starts without.
  set(gpu_objects $<TARGET_OBJECTS:penstock_gpu>)
  list(APPEND library_dependencies CUDA::cudart_static stdc++)
elseif(gpu STREQUAL hip)
  # Custom commands, since CMake's own HIP language doesn't find Debian's packages.
  set(hip_flags -x hip -std=c++17 -O2 -fPIC -ffp-contract=off -fvisibility=hidden -Wall
      -Wno-pass-failed # a loop that is not unrolled is no fault
      --offload-arch=${hip_targets} "-DPS_HIP_TARGETS=\"${hip_targets}\""
      -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)
  if(PENSTOCK_WERROR)
    list(APPEND hip_flags -Werror)
  endif()
  foreach(source ${gpu_folder}/device.cu ${kernel_sources})
    get_filename_component(name ${source} NAME_WE)
    set(object ${PROJECT_BINARY_DIR}/hip_${name}.o)
    add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
      COMMAND ${hip_command} ${hip_flags} -MD -MF ${object}.d -c ${source} -o ${object})
    list(APPEND gpu_objects ${object})
  endforeach()
  add_custom_target(penstock_hip_kernels DEPENDS ${gpu_objects})
  add_library(penstock_gpu OBJECT ${gpu_c_sources})
  add_dependencies(penstock_gpu penstock_hip_kernels)
  list(APPEND gpu_objects $<TARGET_OBJECTS:penstock_gpu>)
  list(APPEND library_dependencies ${hip_library} stdc++)
elseif(gpu STREQUAL host)
  set(gpu_objects $<TARGET_OBJECTS:penstock_gpu_host>)
  list(APPEND library_dependencies stdc++)
elseif(NOT gpu STREQUAL none)
  message(FATAL_ERROR "PENSTOCK_GPU is ${gpu}; expected auto, cuda, hip, host or none")
endif()

if(gpu MATCHES "cuda|hip")
  add_link_options(LINKER:--build-id) # under which a passed self-test is remembered
endif()
if(gpu_objects)
  string(TOUPPER ${gpu} runtime)
  set_source_files_properties(${PROJECT_SOURCE_DIR}/src/backends/backend.c
                              PROPERTIES COMPILE_DEFINITIONS "PS_HAVE_GPU;PS_HAVE_${runtime}")
endif()
