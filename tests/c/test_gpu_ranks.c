/* Shards on the GPU. This file is built twice. test_gpu_ranks_emulated has a stand-in for NCCL.
 * test_gpu_ranks runs several ranks on one real card through the host, and one with NCCL.
 *
 * The first argument picks tests. With a second, the emulation takes all models, as a card does. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "backends/gpu/exchange.h"
#include "backends/gpu/host/emulator.h"
#include "engine_crowd.h"
#include "forked_ranks.h"
#include "gpu_shard.h"
#include "measure/selftest/conformance.h"
#include "mock_nccl.h"
#include "plan/shard.h"
#include "shard_models.h"

static const float TOLERANCE = PS_GPU_TOLERANCE; /* as for one rank */
static const ps_settings DEFAULTS = {.threads = 1};

/* What the next ranks will do. */
static bool has_own_cards;
static int wave_size = 32, largest_batch = 17;
static const ps_test_model *models;
static size_t n_models;

static bool is_thorough;

static mock_nccl *mock; /* NULL on a real card */

#ifdef MOCK_NCCL
enum { IS_EMULATED = true };
void enqueue_on_emulator(void *stream, void (*work)(void *), void *argument);
int count_held_by_emulator(void);

/* Once it is loaded, the back end finds it by its name. */
static void prepare_rank(void)
{
    assert_true(ps_system_load_library(MOCK_NCCL, &(ps_symbol){"mock", (void *)&mock}, 1));
    *mock = (mock_nccl){&shared->of_library, enqueue_on_emulator, count_held_by_emulator,
                        .version = 22809};
    ps_gpu_emulate_chip(wave_size == 64 ? "gfx942" : "gfx1151");
}
#else
enum { IS_EMULATED = false };

static void prepare_rank(void)
{
    ps_gpu_device device;
    ps_error error;
    if (ps_gpu_device_open(false, &device, &error) != PS_OK)
        skip_ranks(error.message);
    ps_gpu_device_close(&device);
    if (has_own_cards && !ps_system_load_library("libnccl.so.2", NULL, 0) &&
        !ps_system_load_library("librccl.so.1", NULL, 0))
        skip_ranks("neither NCCL nor RCCL is installed");
}
#endif

static const char *card_name(void)
{
    static const char *const names[MOST_RANKS] = {"a", "b", "c", "d"};
    return names[has_own_cards ? host.rank : 0];
}

/* ---- Sums on their own ---- */

/* Of many magnitudes, so that another order of adding gives other bits. */
static float part_of(int32_t rank, size_t index)
{
    const uint64_t bits = ps_sample_mix(index * (MOST_RANKS + 1) + rank + 1);
    return ldexpf((float)(int32_t)bits, (int)(bits >> 60) - 40);
}

static float *upload_part(ps_gpu_device *device, int32_t rank, size_t count, float *values)
{
    for (size_t i = 0; i < count; i++)
        values[i] = part_of(rank, i);
    float *memory = ps_gpu_alloc(device, count * sizeof(float));
    ps_gpu_upload(device, memory, values, count * sizeof(float));
    return memory;
}

/* The output is wider than the sum, which ends inside a group of four. A graph is run twice. */
static void check_sum(ps_gpu_links *links, int32_t n_rows, bool accumulate)
{
    enum { WIDTH = 4034, PITCH = 4096, OUTPUT_PITCH = 4160 };
    ps_gpu_device *device = links->device;
    const size_t n_outputs = (size_t)n_rows * OUTPUT_PITCH;
    float *values = test_malloc(n_outputs * sizeof(float));
    const ps_gpu_exchange_args args = {
        {PS_EXCHANGE_SUM, WIDTH, .accumulate = accumulate},
        .n_rows = n_rows,
        .input = {upload_part(device, host.rank, (size_t)n_rows * PITCH, values), PITCH, false},
        .output = {upload_part(device, MOST_RANKS, n_outputs, values), OUTPUT_PITCH, false}};
    if (links->nccl)
        ps_gpu_capture_begin(device);
    ps_gpu_exchange(links, &args);
    ps_gpu_graph *graph = links->nccl ? ps_gpu_capture_end(device) : NULL;
    for (int i = 0; i < 2 && graph; i++)
        ps_gpu_graph_launch(device, graph);
    ps_gpu_download(device, values, args.output.data, n_outputs * sizeof(float));
    assert_ok(device->failure.code, &device->failure);

    for (size_t i = 0; i < n_outputs; i++) {
        const size_t column = i % OUTPUT_PITCH, index = i / OUTPUT_PITCH * PITCH + column;
        float sum = part_of(0, index), expected = part_of(MOST_RANKS, i);
        for (int32_t rank = 1; rank < host.n_ranks; rank++)
            sum += part_of(rank, index);
        for (int run = 0; run < (graph ? 2 : 1) && column < WIDTH; run++)
            expected = accumulate ? expected + sum : sum;
        if (values[i] != expected)
            fail_msg("of %d rows, value %zu is %a and not %a", n_rows, i, values[i], expected);
    }
    ps_gpu_graph_destroy(graph);
    ps_gpu_free(args.input.data);
    ps_gpu_free(args.output.data);
    test_free(values);
}

static void check_sums(void)
{
    enum { MOST_GATHERED_ROWS = PS_GPU_MOST_GATHERED_FLOATS / 4096 };
    prepare_rank();
    ps_error error;
    ps_gpu_device device;
    assert_ok(ps_gpu_device_open(false, &device, &error), &error);
    const size_t most_floats = PS_GPU_MOST_GATHERED_FLOATS + 4096;
    const size_t size = (1 + host.n_ranks) * most_floats * sizeof(float);
    float *scratch = ps_gpu_alloc(&device, size);
    ps_gpu_links links = {&device, &host, most_floats, .scratch = scratch};
    assert_ok(ps_gpu_links_open(&links, card_name(), &error), &error);
    assert_int_equal(links.nccl != NULL, has_own_cards);
    if (!IS_EMULATED && host.rank == 0)
        print_message("%d on %s, %s\n", host.n_ranks, device.name, links.description);

    check_sum(&links, 1, false);
    check_sum(&links, 3, true);
    const int n_groups = mock ? mock->n_groups : 0;
    check_sum(&links, MOST_GATHERED_ROWS + 1, true);
    ps_gpu_links_close(&links);
    if (mock && has_own_cards) {
        assert_int_equal(mock->n_groups, n_groups + 1);
        assert_true(mock->n_destroyed == 1 && mock->n_aborted == 0);
    }
    ps_gpu_free(scratch);
    ps_gpu_device_close(&device);
}

static void test_sums_through_the_host_are_in_rank_order(void **state)
{
    (void)state;
    has_own_cards = false;
    run_ranks(3, check_sums);
}

static void test_nccl_moves_short_and_long_sums_in_a_graph(void **state)
{
    (void)state;
    has_own_cards = true;
    run_ranks(IS_EMULATED ? 3 : 1, check_sums);
}

/* ---- Whole models ---- */

static void *copy_of(const void *items, size_t count, size_t room, size_t item_size)
{
    void *copy = calloc(room, item_size);
    require(copy != NULL, "there is memory");
    return memcpy(copy, items, count * item_size);
}

/* A shard for one rank, which the product has no use for: the whole plan of a dense model, with an
 * exchange wherever a real shard has one. */
static ps_status cut_for_one(const ps_plan *plan, ps_plan **cut, ps_error *error)
{
    (void)error;
    ps_plan *shard = *cut = copy_of(plan, 1, 1, sizeof *plan);
    shard->n_ranks = 1;
    shard->weights = copy_of(plan->weights, plan->n_weights, plan->n_weights, sizeof(ps_weight));
    shard->vectors = copy_of(plan->vectors, plan->n_vectors, plan->n_vectors, sizeof(ps_vector));
    for (ps_vector *own = shard->vectors; own < shard->vectors + plan->n_vectors; own++)
        own->values = copy_of(own->values, own->size, own->size, sizeof(float));
    const int32_t partial = shard->n_buffers++;
    shard->buffers = copy_of(plan->buffers, partial, partial + 1, sizeof *plan->buffers);
    shard->buffers[partial] = plan->buffers[plan->ops[0].output];
    shard->ops = copy_of(plan->ops, 0, 2 * (size_t)plan->n_ops, sizeof(ps_op));
    ps_op *to = shard->ops;
    for (const ps_op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        ps_op *own = to++;
        *own = *op;
        if (op->kind == PS_OP_LOGITS)
            *to++ = (ps_op){
                PS_OP_EXCHANGE, "gather",
                PS_NONE,        PS_NONE,
                PS_NONE,        .exchange = {PS_EXCHANGE_LOGITS, .width = plan->vocab_size}};
        if (op->kind != PS_OP_PRODUCT || !op->product.accumulate)
            continue;
        own->output = partial;
        own->product.accumulate = false;
        const ps_exchange_op sum = {PS_EXCHANGE_SUM, plan->buffers[op->output].width,
                                    .accumulate = true};
        *to++ = (ps_op){PS_OP_EXCHANGE, "sum", op->layer, partial, op->output, .exchange = sum};
    }
    shard->target.n_ops = shard->n_ops = (int32_t)(to - shard->ops);
    shard->target.n_buffers = shard->n_buffers;
    return PS_OK;
}

static ps_status cut_for_rank(const ps_plan *plan, ps_plan **shard, ps_error *error)
{
    return ps_plan_shard(plan, host.rank, host.n_ranks, shard, error);
}

static ps_status open_rank(const ps_settings *settings, ps_backend **backend, ps_error *error)
{
    PS_TRY(open_gpu_shard(settings, &host, host.n_ranks > 1 ? cut_for_rank : cut_for_one, backend,
                          error));
    snprintf((*backend)->pci_address, sizeof(*backend)->pci_address, "%s", card_name());
    return PS_OK;
}

/* Every rank holds its own logits to those of ref's whole plan, and to its own in other batches. */
static void check_models(void)
{
    prepare_rank();
    for (const ps_test_model *model = models; model < models + n_models; model++) {
        float worst = 0;
        const ps_conformance suite = {open_rank,
                                      &DEFAULTS,
                                      TOLERANCE,
                                      .prompt_rows = is_thorough ? 35 : 9,
                                      .cuts = {1, {is_thorough ? 19 : 7}},
                                      .batch_sizes = {1 + is_thorough, {5, largest_batch}},
                                      .worst_error = &worst,
                                      .is_brief = !is_thorough};
        ps_error error;
        assert_ok(model == &SHARD_ENCODER
                      ? ps_conformance_check_pooled(&suite, model, PS_POOLING_MEAN, &error)
                      : ps_conformance_check(&suite, model, &error),
                  &error);
        if (is_thorough && host.rank == 0)
            print_message("%s on %d: at most %.4f from ref\n", model->name, host.n_ranks, worst);
    }
    assert_true(!mock || (mock->n_captured_calls > 0) == has_own_cards);
}

static void check_on_ranks(int32_t n_ranks, const ps_test_model *first, size_t count)
{
    models = first;
    n_models = count;
    run_ranks(n_ranks, check_models);
}

/* No vocabulary divides evenly, and most rows have ranks that hold none of their picks. */
static void test_shards_conform(void **state)
{
    (void)state;
    static const ps_test_model granite = {
        "granite", .format = {4, 32, .type = PS_F16}, "granitemoehybrid", 32, 32, 41, 2, 1,
        32,        SHARD_GRANITE(32) SHARD_TIED};
    static const ps_test_model gpt_oss = {
        "gpt-oss",
        .format = {0, 0, .type = PS_BF16},
        "gpt_oss",
        30,
        19,
        61,
        4,
        2,
        16,
        ", \"rope_scaling\": {\"rope_type\": \"default\"}" SET(sliding_window, 6)
            SET(num_local_experts, 6) SET(num_experts_per_tok, 2)};
    has_own_cards = IS_EMULATED;
    check_on_ranks(2, &granite, 1);
    has_own_cards = false;
    wave_size = 64;
    check_on_ranks(4, &gpt_oss, 1);
    wave_size = 32;
    if (!is_thorough)
        return;
    check_on_ranks(4, SHARD_MODELS, PS_COUNT(SHARD_MODELS));
    check_on_ranks(2, &SHARD_ENCODER, 1);
}

static void test_nccl_runs_inside_the_captured_step(void **state)
{
    (void)state;
    has_own_cards = true;
    static const ps_test_model small = {
        "dense", .format = {4, 32, .type = PS_F16}, "llama", 32, 32, 16, 1, 1, 16};
    static const ps_test_model wide = {
        "wide", .format = {4, 64, .type = PS_F16}, "llama", 4160, 64, 515, 2, 1, 64};
    largest_batch = IS_EMULATED ? 17 : 65; /* so many wide rows are a long sum */
    check_on_ranks(1, IS_EMULATED ? &small : &wide, 1);
    largest_batch = 17;
}

/* ---- Under an engine ---- */

enum { N_SCORED = 9, N_DRAWN = 10 };

static ps_engine *load_glm(backend_opener *open, const char *drafter)
{
    const tiny_config draft = write_tiny_config(TINY_DENSE, MODEL_CONTEXT);
    ps_settings *settings = SETTINGS("speculate", drafter, "draft-min", "2", "draft-max", "2",
                                     "parallel", "1", "ctx-size", "32", "bits", "16");
    settings->draft_model = strcmp(drafter, "draft") ? NULL : draft.path;
    ps_engine *engine = load_on(open, PS_KERNELS_BEST, TINY_SPARSE, settings);
    unlink(draft.path);
    return engine;
}

static reply reply_of(ps_engine *engine)
{
    int32_t prompt[N_SCORED];
    ps_request request = make_request(engine, prompt, N_SCORED, N_DRAWN, 1);
    request.sampling = ps_sampling_neutral();
    request.sampling.seed = 1;
    request.sampling.temperature = 4; /* at which some drafts stand and some fall */
    request.prompt_logprobs = true;
    const reply result = run_alone(engine, request);
    ps_engine_destroy(engine);
    return result;
}

static void check_speculation_of_shards(void)
{
    prepare_rank();
    const reply plain = reply_of(load_glm(open_rank, "off"));
    const reply drafted = reply_of(load_glm(open_rank, "mtp"));
    assert_reply(&drafted, &plain);
    assert_in_range(drafted.n_accepted, 1, drafted.n_drafted - 1);
    if (is_thorough) {
        const reply by_model = reply_of(load_glm(open_rank, "draft"));
        assert_reply(&by_model, &plain);
        assert_true(by_model.n_accepted > 0);
    }
    if (host.rank > 0)
        return;
    const reply whole = reply_of(load_glm(ps_gpu_open, "mtp"));
    assert_memory_equal(drafted.tokens, whole.tokens, sizeof whole.tokens);
    assert_int_equal(drafted.n_accepted, whole.n_accepted);
    for (int32_t i = 0; i < N_SCORED - 1; i++)
        assert_true(fabsf(drafted.prompt_logprobs[i] - whole.prompt_logprobs[i]) < TOLERANCE);
}

static void test_latent_shards_speculate_as_one_rank_does(void **state)
{
    (void)state;
    has_own_cards = IS_EMULATED;
    run_ranks(2, check_speculation_of_shards);
}

#ifdef MOCK_NCCL

/* ---- Failures ---- */

static ps_status load_dense(ps_engine **engine, ps_error *error)
{
    ps_settings *settings =
        SETTINGS("parallel", "1", "ctx-size", "32", "threads", "1", "bits", "16");
    ps_backend *backend;
    assert_ok(open_rank(settings, &backend, error), error);
    *engine = open_tiny_model(settings, backend);
    const ps_status status = ps_engine_load(*engine, settings, error);
    ps_settings_destroy(settings);
    return status;
}

static ps_engine *start_reply(reply *record)
{
    ps_engine *engine;
    ps_error error;
    assert_ok(load_dense(&engine, &error), &error);
    int32_t prompt[2];
    submit(engine, make_request(engine, prompt, 2, 20, 1), record);
    while (record->n_tokens == 0)
        step(engine);
    return engine;
}

/* The reply must fail, with no token from a step that was cut short. */
static void assert_failure(ps_engine *engine, const char *message)
{
    ps_error error;
    const ps_event *events;
    size_t n_events;
    assert_int_equal(ps_engine_step(engine, &events, &n_events, &error), PS_ERROR_DEVICE);
    assert_contains(error.message, message);
    ps_engine_destroy(engine);
}

/* The second rank leaves in mid-reply, and the first is then waiting for it in its next step. */
static void check_lost_rank(void)
{
    prepare_rank();
    reply record;
    ps_engine *engine = start_reply(&record);
    if (host.rank == 1) {
        const mailboxes *mail = has_own_cards ? &shared->of_library : &shared->of_host;
        await_mailbox(&mail->from_to[0][1], true, &shared->has_lost_rank);
        shared->has_lost_rank = true;
        return;
    }
    assert_failure(engine, "a rank is lost");
    assert_true(mock->n_aborted == has_own_cards && mock->n_destroyed == 0);
}

static void test_a_lost_rank_ends_the_wait_with_an_error(void **state)
{
    (void)state;
    for (int own = 0; own < 2; own++) {
        has_own_cards = own;
        run_ranks(2, check_lost_rank);
    }
}

static void check_library_errors(void)
{
    prepare_rank();
    ps_engine *engine;
    ps_error error;
    mock->connect_result = MOCK_SYSTEM_ERROR;
    assert_int_equal(load_dense(&engine, &error), PS_ERROR_DEVICE);
    assert_string_equal(error.message, "NCCL cannot connect the ranks: the mock's system error");
    ps_engine_destroy(engine);

    mock->connect_result = 0;
    mock->call_result = MOCK_SYSTEM_ERROR;
    assert_int_equal(load_dense(&engine, &error), PS_ERROR_DEVICE);
    assert_string_equal(error.message, "NCCL cannot queue an exchange: the mock's system error");
    ps_engine_destroy(engine);

    mock->call_result = 0;
    reply record;
    engine = start_reply(&record);
    assert_contains(ps_engine_device(engine), ", NCCL 2.28.9");
    mock->async_result = MOCK_REMOTE_ERROR;
    while (mock->n_aborted == 0)
        usleep(1000);
    assert_failure(engine, "NCCL cannot reach the other ranks: the mock's remote error");
}

static void test_the_librarys_errors_are_reported(void **state)
{
    (void)state;
    has_own_cards = true;
    run_ranks(2, check_library_errors);
}

static void check_loss_while_connecting(void)
{
    prepare_rank();
    ps_engine *engine;
    ps_error error;
    mock->hangs_in_connect = host.rank == 0;
    mock->connect_result = MOCK_SYSTEM_ERROR;
    assert_int_equal(load_dense(&engine, &error), PS_ERROR_DEVICE);
    shared->has_lost_rank = true;
    assert_contains(error.message, host.rank == 0 ? "a rank is lost" : "cannot connect");
    ps_engine_destroy(engine);
}

static void test_a_rank_that_never_connects_ends_the_load(void **state)
{
    (void)state;
    has_own_cards = true;
    run_ranks(2, check_loss_while_connecting);
}

static void check_way_through_the_host(void)
{
    prepare_rank();
    mock->version = host.rank == 1 ? 2708 : mock->version;
    reply record;
    ps_engine *engine = start_reply(&record);
    assert_contains(ps_engine_device(engine), ", through the host and without graphs: ");
    assert_contains(ps_engine_device(engine), has_own_cards ? "lacks NCCL" : "share a card");
    ps_engine_destroy(engine);
    assert_int_equal(mock->n_destroyed, 0);
}

static void test_the_description_says_why_data_goes_through_the_host(void **state)
{
    (void)state;
    for (int own = 0; own < 2; own++) {
        has_own_cards = own;
        run_ranks(2, check_way_through_the_host);
    }
}

#endif

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_nccl_moves_short_and_long_sums_in_a_graph),
        cmocka_unit_test(test_nccl_runs_inside_the_captured_step),
        cmocka_unit_test(test_sums_through_the_host_are_in_rank_order),
        cmocka_unit_test(test_shards_conform),
        cmocka_unit_test(test_latent_shards_speculate_as_one_rank_does),
#ifdef MOCK_NCCL
        cmocka_unit_test(test_a_lost_rank_ends_the_wait_with_an_error),
        cmocka_unit_test(test_the_librarys_errors_are_reported),
        cmocka_unit_test(test_a_rank_that_never_connects_ends_the_load),
        cmocka_unit_test(test_the_description_says_why_data_goes_through_the_host),
#endif
    };
    is_thorough = !IS_EMULATED || argc > 2;
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
