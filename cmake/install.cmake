# What `cmake --install` gives. The packages take the component `common` and their own binaries.
include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME common)

# ROCm's library may lie outside the loader's folders.
set_target_properties(penstock penstock_shared PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS penstock penstock_shared COMPONENT binaries)
install(FILES include/penstock.h TYPE INCLUDE)
install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC PATTERN __pycache__ EXCLUDE)

cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX OUTPUT_VARIABLE pc_to_prefix
           BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR OUTPUT_VARIABLE prefix_to_headers
           BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/penstock.pc.in penstock.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/penstock.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

function(install_manual format name destination)
  set(file ${PROJECT_BINARY_DIR}/manual/${name})
  add_custom_command(OUTPUT ${file} DEPENDS penstock VERBATIM
                     COMMAND penstock --print-manual ${format} > ${file})
  target_sources(penstock_manual PRIVATE ${file})
  install(FILES ${file} DESTINATION ${destination})
endfunction()

# The program prints these, so a build for another machine has none.
add_custom_target(penstock_manual ALL)
if(NOT CMAKE_CROSSCOMPILING)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/manual)
  install_manual(man penstock.1 ${CMAKE_INSTALL_MANDIR}/man1)
  install_manual(bash penstock ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
  install_manual(zsh _penstock ${CMAKE_INSTALL_DATADIR}/zsh/site-functions)
  install_manual(fish penstock.fish ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
  # Under /usr, Debian's zsh looks only here.
  install(FILES ${PROJECT_BINARY_DIR}/manual/_penstock COMPONENT packaged EXCLUDE_FROM_ALL
          DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions)
endif()
