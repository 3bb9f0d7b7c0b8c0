# Makes a shared library libpenstock.so.MAJOR, which exports only what penstock.h declares.
function(make_public_library target)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME penstock VERSION ${PROJECT_VERSION}
                        SOVERSION ${PROJECT_VERSION_MAJOR})
  if(NOT APPLE)
    set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
    target_link_options(${target} PRIVATE LINKER:--version-script=${exports})
    set_target_properties(${target} PROPERTIES LINK_DEPENDS ${exports})
  endif()
endfunction()
