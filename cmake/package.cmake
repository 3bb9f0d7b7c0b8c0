# CPack's .deb and tarball, which are made on Debian or Ubuntu. Their program and library are the
# build's objects linked once more, with every dependency but libcurl and OpenSSL inside.
if(NOT EXISTS /etc/debian_version OR CMAKE_CROSSCOMPILING OR PENSTOCK_SANITIZE
   OR PENSTOCK_SANITIZE_THREADS)
  return()
endif()

set(packaged_dependencies ${library_archives} ${library_dependencies})
list(REMOVE_ITEM packaged_dependencies PkgConfig::TEXT)

add_library(packaged_library SHARED $<TARGET_OBJECTS:penstock_objects> ${gpu_objects})
target_link_libraries(packaged_library PRIVATE ${packaged_dependencies})
make_public_library(packaged_library)

# The archives are named as files, since as targets they would bring the shared dependencies.
add_executable(packaged_program $<TARGET_OBJECTS:penstock>)
add_dependencies(packaged_program penstock)
target_link_libraries(packaged_program PRIVATE $<TARGET_FILE:penstock_server>
                      $<TARGET_FILE:penstock_static> ${cli_archives} ${server_archives}
                      ${packaged_dependencies})
set_target_properties(packaged_program packaged_library PROPERTIES
                      OUTPUT_NAME penstock EXCLUDE_FROM_ALL ON SKIP_BUILD_RPATH ON
                      RUNTIME_OUTPUT_DIRECTORY packaged LIBRARY_OUTPUT_DIRECTORY packaged)
install(TARGETS packaged_program packaged_library
        RUNTIME COMPONENT packaged EXCLUDE_FROM_ALL LIBRARY COMPONENT packaged EXCLUDE_FROM_ALL)

# The licences of what is linked in ask for their notices to go with it.
foreach(name libjson-c-dev libpcre2-dev libutf8proc-dev libevent-dev libedit-dev libncurses-dev
             libbsd-dev libmd-dev)
  install(FILES /usr/share/doc/${name}/copyright DESTINATION ${CMAKE_INSTALL_DOCDIR}/licences
          RENAME ${name} COMPONENT packaged EXCLUDE_FROM_ALL)
endforeach()

if(PENSTOCK_TESTS)
  add_custom_target(package_contents ALL)
  set(CMAKE_SKIP_INSTALL_ALL_DEPENDENCY ON) # or CPack would build every test first
else()
  add_custom_target(package_contents)
endif()
add_dependencies(package_contents packaged_program packaged_library penstock_manual)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} penstock common /
                                 ${PROJECT_BINARY_DIR} penstock packaged /)
set(CPACK_PACKAGE_FILE_NAME penstock-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The Penstock maintainers")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "Chats in a terminal, or serves OpenAI, Anthropic and llama-server clients.")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
include(CPack)
