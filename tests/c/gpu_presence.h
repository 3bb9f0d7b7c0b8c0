/* For tests that are built for a real GPU too. Include it after cmocka.h. */
#ifndef PS_TESTS_GPU_PRESENCE_H
#define PS_TESTS_GPU_PRESENCE_H

#include "backends/gpu/device.h"

static inline void skip_without_gpu(void)
{
    ps_gpu_device device;
    ps_error error;
    const ps_status status = ps_gpu_device_open(false, &device, &error);
    ps_gpu_device_close(&device);
    if (status != PS_OK) {
        print_message("skipped: %s\n", error.message);
        skip();
    }
}

#endif
