#include "backends/gpu/links.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "plan/shard.h"

typedef struct {
    char machine[256], card[32];
} card_name;

static ps_status find_shared_card(ps_collectives *host, const char *card, bool *is_shared,
                                  ps_error *error)
{
    card_name own = {0}, all[PS_MAX_RANKS];
    gethostname(own.machine, sizeof own.machine - 1);
    snprintf(own.card, sizeof own.card, "%s", card);
    PS_TRY(host->all_gather(host, &own, sizeof own, all, error));
    *is_shared = false;
    for (int32_t rank = 0; rank < host->n_ranks; rank++)
        for (int32_t other = 0; other < rank; other++)
            *is_shared |= memcmp(&all[rank], &all[other], sizeof own) == 0;
    return PS_OK;
}

/* The library connects the ranks and takes its memory when a way of moving is first used. That
 * should happen now, and not in a capture or a request. */
static void warm_up(ps_gpu_links *links)
{
    const size_t n_ranks = links->host->n_ranks, piece = links->most_floats / n_ranks;
    for (size_t count = links->most_floats; count > 0; count /= 16)
        ps_gpu_links_gather(links, ps_gpu_links_own(links), count);
    if (piece > 0)
        ps_gpu_links_deal(links, ps_gpu_links_own(links), piece * n_ranks, piece);
    ps_gpu_mark(links->device, 0);
    ps_gpu_wait(links->device, 0);
    ps_gpu_links_check(links);
}

ps_status ps_gpu_links_open(ps_gpu_links *links, const char *card, ps_error *error)
{
    bool is_shared = false; /* which the library refuses */
    PS_TRY(find_shared_card(links->host, card, &is_shared, error));
    if (!is_shared)
        PS_TRY(ps_nccl_open(links->device, links->host, &links->nccl, error));
    const char *library = ps_nccl_name(links->device);
    if (links->nccl) {
        const int version = ps_nccl_version(links->nccl);
        snprintf(links->description, sizeof links->description, "%s %d.%d.%d", library,
                 version / 10000, version / 100 % 100, version % 100);
        warm_up(links);
    } else {
        snprintf(links->description, sizeof links->description,
                 "through the host and without graphs: %s%s",
                 is_shared ? "ranks share a card" : "a rank lacks ", is_shared ? "" : library);
        links->staging = ps_gpu_alloc_pinned(links->device, (1 + links->host->n_ranks) *
                                                                links->most_floats * sizeof(float));
    }
    return ps_gpu_check(links->device, error);
}

void ps_gpu_links_close(ps_gpu_links *links)
{
    ps_nccl_close(links->nccl);
    ps_gpu_free_pinned(links->staging);
    *links = (ps_gpu_links){0};
}

void ps_gpu_links_check(ps_gpu_links *links)
{
    if (links->nccl)
        ps_nccl_check(links->nccl);
}

/* Each rank gives `count` floats, which lie `stride` apart in the result. The download also waits
 * for the last upload from the staging. */
static void gather_on_host(ps_gpu_links *links, const float *own, size_t count, size_t stride,
                           bool keeps_result)
{
    ps_gpu_device *device = links->device;
    float *all = links->staging + links->most_floats;
    const size_t bytes = stride * sizeof(float);
    ps_gpu_download(device, links->staging, own, count * sizeof(float));
    memset(links->staging + count, 0, bytes - count * sizeof(float));
    if (device->failure.code == PS_OK &&
        links->host->all_gather(links->host, links->staging, bytes, all, &device->failure) ==
            PS_OK &&
        keeps_result)
        ps_gpu_upload(device, ps_gpu_links_all(links), all, links->host->n_ranks * bytes);
}

void ps_gpu_links_gather(ps_gpu_links *links, const float *own, size_t count)
{
    if (links->device->census)
        return;
    if (links->nccl)
        ps_nccl_gather(links->nccl, own, count, ps_gpu_links_all(links));
    else
        gather_on_host(links, own, count, count, true);
}

void ps_gpu_links_deal(ps_gpu_links *links, const float *own, size_t count, size_t piece)
{
    if (links->device->census)
        return;
    if (links->nccl) {
        ps_nccl_deal(links->nccl, own, count, piece, ps_gpu_links_all(links));
        return;
    }
    for (int32_t rank = 0; rank < links->host->n_ranks; rank++)
        gather_on_host(links, own + rank * piece, ps_gpu_piece_floats(count, piece, rank), piece,
                       rank == links->host->rank);
}
