# Writes page_files.inc, with an array for each file of the chat page: chat.js becomes chat_js.
# That happens while configuring, so that the linters find it without a build.
file(GLOB page_files CONFIGURE_DEPENDS src/server/page/*.html src/server/page/*.css
     src/server/page/*.js src/server/page/*.svg)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})

set(page_arrays "")
foreach(page_file ${page_files})
  cmake_path(GET page_file FILENAME page_name)
  string(MAKE_C_IDENTIFIER "${page_name}" page_name)
  file(READ "${page_file}" page_bytes HEX)
  string(REGEX REPLACE ".." "0x\\0," page_bytes "${page_bytes}")
  string(APPEND page_arrays "static const unsigned char ${page_name}[] = {${page_bytes}};\n")
endforeach()
file(CONFIGURE OUTPUT page/page_files.inc CONTENT "${page_arrays}")
target_include_directories(penstock_server PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/page")
