# All targets are in one program, since linking is most of what each would cost.
add_executable(fuzz chat.c files.c json.c languages.c model.c request.c support.c targets.c)
target_link_options(fuzz PRIVATE LINKER:--wrap=ps_model_readout) # see model.c

if(NOT PENSTOCK_LIBFUZZER)
  target_sources(fuzz PRIVATE seeded.c)
  target_compile_definitions(fuzz PRIVATE FUZZ_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(fuzz PRIVATE test_support)
  file(GLOB names RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/seeds CONFIGURE_DEPENDS seeds/*)
  foreach(name ${names})
    add_test(NAME fuzz_${name} COMMAND fuzz ${name})
  endforeach()
  return()
endif()

# scripts/fuzz.sh's build, with clang. It has no model family and no back end: the linker drops the
# functions that would call them.
set(patterns base/*.c format/*.c format/gguf/*.c text/*.c text/*/*.c measure/profile/*.c
    measure/guard.c backends/trace.c models/model.c plan/plan.c engine/defaults.c engine/input.c
    engine/load.c engine/open.c engine/pooled.c engine/request.c engine/step.c engine/struct_sizes.c
    engine/token_sets.c server/*.c server/anthropic/*.c server/http/body.c server/llama/*.c
    server/openai/*.c server/pooling/*.c server/responses/*.c server/runner/*.c)
list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/src/)
file(GLOB parsers CONFIGURE_DEPENDS ${patterns})
list(FILTER parsers EXCLUDE REGEX "/(system_portable|writer|random).c$")
add_library(fuzzed STATIC ${parsers})
target_compile_options(fuzzed PRIVATE -fsanitize=fuzzer-no-link)
target_compile_definitions(fuzzed PRIVATE PS_VERSION="${PROJECT_VERSION}")
file(GLOB jinja ${PROJECT_SOURCE_DIR}/src/text/jinja/*.c)
set_property(SOURCE ${jinja} PROPERTY COMPILE_DEFINITIONS FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
target_link_libraries(fuzzed PUBLIC ${library_dependencies})
target_link_libraries(fuzz PRIVATE fuzzed)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer LINKER:--gc-sections,-z,start-stop-gc)
