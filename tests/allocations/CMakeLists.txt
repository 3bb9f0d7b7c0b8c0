add_executable(fail_allocations allocator.c engine.c profile.c server.c sweep.c
               $<TARGET_OBJECTS:penstock_gpu_host>)
target_link_libraries(fail_allocations PRIVATE watched_gpu)
target_compile_options(fail_allocations PRIVATE -fvisibility=default -fno-builtin)
# A sanitizer's own start allocates, before instrumented code can run.
set_property(SOURCE allocator.c PROPERTY COMPILE_OPTIONS -fno-sanitize=all)
set(wrapped ps_arena_alloc ps_arena_copy mmap munmap pthread_create pthread_join _Znwm
    bufferevent_socket_new evbuffer_add evbuffer_add_cb evbuffer_new evbuffer_pullup event_add
    event_base_new event_base_once event_new evhttp_add_header evhttp_bind_listener evhttp_new
    evhttp_uridecode)
list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
target_link_options(fail_allocations PRIVATE ${wrapped})
