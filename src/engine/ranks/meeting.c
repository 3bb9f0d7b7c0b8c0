#include "engine/ranks/meeting.h"

#include <string.h>

#include "engine/ranks/fingerprint.h"
#include "engine/ranks/world.h"

/* The settings that change what a rank computes. Those of sizes and requests are the leader's. */
static const char *const ALIKE_FLAGS[] = {"rope-scaling", "rope-scale", "cache-type-k",
                                          "cache-type-v", "unfused",    "indexer-native-max-next-n",
                                          "pooling",      "embeddings"};

typedef struct {
    ps_error error;
    double alike_values[PS_COUNT(ALIKE_FLAGS)];
    uint64_t model;
    char device[sizeof((ps_backend *)0)->description];
    char card[sizeof((ps_backend *)0)->pci_address]; /* empty for a CPU */
    size_t free_bytes, most_bytes;
} report;

static void write_report(const ps_settings *settings, const ps_engine *engine, report *own)
{
    const ps_backend *device = engine->backend;
    *own =
        (report){.alike_values = {settings->rope_scaling, settings->rope_scale.value,
                                  settings->key_type, settings->value_type, settings->unfused,
                                  (double)settings->indexer_native_rows, settings->pooling.choice,
                                  settings->pooling.must_pool},
                 .free_bytes = device->ops->free_bytes(device),
                 .most_bytes = settings->device_bytes ? (size_t)settings->device_bytes : SIZE_MAX};
    memcpy(own->device, device->description, sizeof own->device);
    memcpy(own->card, device->pci_address, sizeof own->card);
    ps_fingerprint_plan(engine->plan, &own->model, &own->error);
}

/* Every rank computes some things whole, such as a router's choice, and all must get the same bits.
 * All of a card's description counts. A CPU's has only its threads after the first comma. */
static bool have_same_kernels(const report *first, const report *other)
{
    const char *end = first->card[0] ? "" : ",";
    const size_t size = strcspn(first->device, end);
    return size == strcspn(other->device, end) && !memcmp(first->device, other->device, size);
}

static ps_status compare(const report *first, const report *other, int32_t rank, ps_error *error)
{
    *error = other->error;
    if (error->code != PS_OK)
        return rank ? ps_error_prefix(error, "rank %d", rank) : error->code;
    for (size_t i = 0; i < PS_COUNT(ALIKE_FLAGS); i++)
        if (other->alike_values[i] != first->alike_values[i])
            return PS_FAIL(error, PS_ERROR_ARGUMENT,
                           "rank %d has another --%s than rank 0; give it as a flag, since mpirun "
                           "may pass no variable on to other machines",
                           rank, ALIKE_FLAGS[i]);
    if (other->model != first->model)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "rank %d has another model or draft model than rank 0, or another revision",
                       rank);
    if (!have_same_kernels(first, other))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "rank %d runs on %s, but rank 0 on %s; choose what all have with --device "
                       "and --kernels",
                       rank, other->device, first->device);
    return PS_OK;
}

static size_t share_of(const ps_world_layout *layout, const report *all, int32_t rank)
{
    size_t n_sharing = 1;
    for (int32_t other = 0; other < layout->n_ranks; other++)
        n_sharing += other != rank && layout->machines[other] == layout->machines[rank] &&
                     !strcmp(all[other].card, all[rank].card);
    return PS_MIN(all[rank].free_bytes / n_sharing, all[rank].most_bytes);
}

ps_status ps_ranks_meet(const ps_settings *settings, const ps_engine *engine, size_t *free_bytes,
                        ps_error *error)
{
    static report own, all[PS_MAX_RANKS]; /* MPI may hold them for good */
    const ps_world_layout *layout = ps_world_describe(settings->world);
    ps_collectives *collectives = ps_world_collectives(settings->world);
    if (engine)
        write_report(settings, engine, &own);
    else
        own = (report){.error = *error};
    PS_TRY(collectives->all_gather(collectives, &own, sizeof own, all, error));
    *free_bytes = SIZE_MAX;
    for (int32_t rank = 0; rank < layout->n_ranks; rank++) {
        PS_TRY(compare(&all[0], &all[rank], rank, error));
        *free_bytes = PS_MIN(*free_bytes, share_of(layout, all, rank));
    }
    return PS_OK;
}
