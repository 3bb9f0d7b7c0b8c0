/* The part of NCCL's and RCCL's interface that is used, so that building needs neither. A call
 * gives a result. Communicators and streams are pointers. */
#ifndef PS_BACKENDS_GPU_NCCL_INTERFACE_H
#define PS_BACKENDS_GPU_NCCL_INTERFACE_H

#include <stddef.h>

enum { PS_NCCL_SUCCESS = 0, PS_NCCL_IN_PROGRESS = 7 };
enum { PS_NCCL_FLOAT32 = 7 };

typedef struct {
    char bytes[128];
} ps_nccl_id;

typedef struct {
    int (*get_version)(int *version);
    const char *(*describe)(int result);
    int (*make_id)(ps_nccl_id *id);
    int (*connect)(void **communicator, int n_ranks, ps_nccl_id id, int rank);
    int (*poll)(void *communicator, int *result);
    int (*abort)(void *communicator), (*destroy)(void *communicator);
    int (*all_gather)(const void *own, void *all, size_t count, int type, void *communicator,
                      void *stream);
    int (*begin_group)(void), (*end_group)(void);
    int (*send)(const void *from, size_t count, int type, int peer, void *communicator,
                void *stream);
    int (*receive)(void *to, size_t count, int type, int peer, void *communicator, void *stream);
} ps_nccl_calls;

#endif
