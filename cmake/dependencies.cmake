# Sets library_dependencies, server_dependencies and cli_dependencies.
option(PENSTOCK_STATIC_DEPENDENCIES
       "Link json-c, PCRE2, utf8proc, libevent and libedit statically" OFF)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(NETWORK REQUIRED IMPORTED_TARGET libcurl libcrypto)
pkg_check_modules(TEXT REQUIRED IMPORTED_TARGET json-c libpcre2-8 libutf8proc)
pkg_check_modules(HTTP REQUIRED IMPORTED_TARGET
                  libevent libevent_pthreads libevent_openssl libssl)
pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)

# The packages always take these.
set(library_archives -l:libjson-c.a -l:libpcre2-8.a -l:libutf8proc.a)
set(server_archives -l:libevent_openssl.a -l:libevent_pthreads.a -l:libevent.a ssl)
set(cli_archives -l:libedit.a -l:libtinfo.a -l:libbsd.a -l:libmd.a)

if(PENSTOCK_STATIC_DEPENDENCIES)
  set(library_dependencies ${library_archives})
  set(server_dependencies ${server_archives})
  set(cli_dependencies ${cli_archives})
else()
  set(library_dependencies PkgConfig::TEXT)
  set(server_dependencies PkgConfig::HTTP)
  set(cli_dependencies PkgConfig::EDIT)
endif()
list(APPEND library_dependencies PkgConfig::NETWORK Threads::Threads m ${CMAKE_DL_LIBS})
if(APPLE)
  list(APPEND library_dependencies iconv)
endif()
