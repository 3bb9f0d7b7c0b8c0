/* The CPU back end's latent attention, indexer and MTP layer. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "backends/ref/ref.h"
#include "backends/sampling.h"
#include "cpu_sets.h"

/* ---- Conformance ---- */

static bool is_released_shape(const ps_test_model *model)
{
    return strstr(model->name, "-real") != NULL;
}

static void test_conforms(void **state)
{
    select_kernels(state);
    const ps_test_model *model;
    for (int32_t i = 0; (model = ps_test_latent_model_at(PS_MODELS_FULL, i)); i++)
        if (!is_released_shape(model))
            check_model(model, 1 + i % 3, strstr(model->name, "v3-") ? 140 : 41);
}

/* At 8 bits, and their closer tolerance. With int8 inputs an indexer's scores move by more than the
 * gaps between them that any tokens give. */
static void test_released_shapes_conform(void **state)
{
    (void)state;
    select_best_kernels();
    const ps_test_model *model;
    for (int32_t i = 0; (model = ps_test_latent_model_at(PS_MODELS_FULL, i)); i++) {
        ps_test_model finer = *model;
        finer.format.bits = 8;
        if (is_released_shape(model))
            check_model(&finer, 2, 24);
    }
}

/* ---- Kernels ---- */

static float e4m3_value(int code)
{
    const int exponent = code >> 3, mantissa = (code & 7) + (exponent ? 8 : 0);
    return ldexpf((float)mantissa, PS_MAX(exponent, 1) - 10);
}

/* Each head has a code's value, the point halfway to the next, and the floats on either side of
 * that. Its largest value, 448, makes the scale 1, and its first two are turned by no angle. */
static void test_queries_round_to_the_nearest_code(void **state)
{
    select_kernels(state);
    enum { SIZE = 7, LAST_CODE = 126 };
    const ps_plan plan = {.vectors = &(ps_vector){.size = 1}};
    const ps_op op = {PS_OP_INDEXER, .indexer = {1, SIZE, .gain = 1}};
    const ps_cpu_row row = {.span = &(ps_span){.pages = (int32_t[]){0}}};
    const float turns[] = {1, 0}, given[SIZE + 1] = {0};
    float page[PS_PAGE_TOKENS * SIZE], found[PS_CPU_INDEX_PITCH];
    for (int code = 0; code < LAST_CODE; code++) {
        const float sign = code % 3 ? 1 : -1;
        const float low = sign * e4m3_value(code), high = sign * e4m3_value(code + 1);
        const float middle = (low + high) / 2;
        float query[SIZE] = {448, 0, low, nextafterf(middle, low), middle, nextafterf(middle, high),
                             high};
        const float expected[SIZE] = {448, 0, low, low, code % 2 ? high : low, high, high};
        const ps_cpu_attention layer = {
            &plan, &op, &row, (float *[]){query}, .turns = turns, .cache = (uint16_t *)page};
        tested->store_index(&layer, 0, given, found);
        for (int i = 0; i < SIZE; i++)
            assert_true(found[i] == expected[i]);
    }
}

static void check_selection(int32_t n_seen, int32_t top_k, uint32_t varying_bits)
{
    enum { MOST = 320 };
    uint32_t ranks[MOST];
    int32_t found[MOST + 1];
    for (int32_t i = 0; i < MOST; i++)
        ranks[i] = i < n_seen ? ((uint32_t)ps_sample_mix(i + top_k) & varying_bits) | 0x100 : ~0u;
    found[top_k] = -1;
    tested->select_positions(ranks, n_seen, top_k, found);
    for (int32_t i = 0, n_chosen = 0; i < n_seen; i++) {
        int32_t n_better = 0;
        for (int32_t j = 0; j < n_seen; j++)
            n_better += ranks[j] > ranks[i] || (ranks[j] == ranks[i] && j < i);
        if (n_better < top_k)
            assert_int_equal(found[n_chosen++], i);
    }
    assert_int_equal(found[top_k], -1);
}

static void test_the_best_are_chosen_and_ties_go_to_the_lower_position(void **state)
{
    select_kernels(state);
    const uint32_t varying_bits[] = {~0u, 0, 1, 0x80000003, 0x7ff00000};
    for (size_t i = 0; i < PS_COUNT(varying_bits); i++)
        for (int32_t n_seen = 2; n_seen < 300; n_seen += 21) {
            check_selection(n_seen, 1, varying_bits[i]);
            check_selection(n_seen, n_seen / 2, varying_bits[i]);
            check_selection(n_seen, n_seen - 1, varying_bits[i]);
        }
}

/* ---- Steps ---- */

enum {
    N_SLOTS = 3,
    VOCAB_SIZE = 50,
    TOP_K = 70,
    MAX_ROWS = 100,
    SLOT_PAGES = 11,
    MAX_POSITIONS = SLOT_PAGES * PS_PAGE_TOKENS,
};

static const ps_limits LIMITS = {MAX_ROWS,
                                 MAX_ROWS,
                                 N_SLOTS,
                                 MAX_POSITIONS,
                                 .n_pages = N_SLOTS * SLOT_PAGES,
                                 .max_drafts = PS_MAX_DRAFTS};

/* In float32, with no choice of experts and only the first layer's indexer in the target. What that
 * one gets differs from ref's by float32's rounding alone, so it must make the same choices. */
#define SPARSE(index_heads, reuses)                                                                \
    ", \"first_k_dense_replace\": 2, \"q_lora_rank\": 24, \"kv_lora_rank\": 40, "                  \
    "\"qk_nope_head_dim\": 12, \"qk_rope_head_dim\": 8, \"v_head_dim\": 10, "                      \
    "\"n_routed_experts\": 2, \"num_experts_per_tok\": 2, \"moe_intermediate_size\": 16, "         \
    "\"index_n_heads\": " #index_heads ", \"index_head_dim\": 21, \"index_topk\": 70, "            \
    "\"index_topk_pattern\": \"FS\", \"num_nextn_predict_layers\": 1, "                            \
    "\"index_share_for_mtp_iteration\": " #reuses

/* A back end and the step being gathered for it. Each slot has a fixed text. */
typedef struct {
    ps_test_plan opened;
    ps_backend *backend;
    int32_t tokens[N_SLOTS][MAX_POSITIONS], pages[N_SLOTS][SLOT_PAGES];
    ps_span spans[N_SLOTS];
    int32_t n_spans;
    int32_t n_rows, n_outputs; /* of the last step */
    float logits[MAX_ROWS][VOCAB_SIZE];
} runner;

static runner *open_runner(const char *config, bool is_ref, ps_settings settings)
{
    const ps_test_model model = {"sparse", .family = "glm_moe_dsa", 48, 32, VOCAB_SIZE, 19, 19, 16,
                                 config};
    runner *run = test_calloc(1, sizeof *run);
    ps_error error;
    if (ps_test_plan_open(&model, &run->opened, &error) != PS_OK ||
        (is_ref ? ps_ref_open : open_tested)(&settings, &run->backend, &error) != PS_OK ||
        run->backend->ops->load(run->backend, &run->opened.plan, &LIMITS, &error) != PS_OK)
        fail_msg("%s", error.message);
    for (int32_t slot = 0; slot < N_SLOTS; slot++) {
        for (int32_t i = 0; i < MAX_POSITIONS; i++)
            run->tokens[slot][i] = (int32_t)(ps_sample_mix(i * N_SLOTS + slot) % VOCAB_SIZE);
        for (int32_t i = 0; i < SLOT_PAGES; i++)
            run->pages[slot][i] = (i * 7 + 3) % SLOT_PAGES * N_SLOTS + slot;
    }
    return run;
}

static void close_runner(runner *run)
{
    ps_backend_destroy(run->backend);
    ps_test_plan_close(&run->opened);
    test_free(run);
}

static ps_span *add_span(runner *run, int32_t slot, int32_t first, int32_t n_rows,
                         int32_t n_outputs)
{
    ps_span *span = &run->spans[run->n_spans++];
    *span = (ps_span){slot,
                      n_rows > PS_MAX_DRAFTS + 1 ? PS_ROWS_PROMPT : PS_ROWS_GENERATED,
                      first,
                      n_rows,
                      n_outputs,
                      run->tokens[slot] + first,
                      run->pages[slot],
                      .sampling = ps_sampling_neutral()};
    return span;
}

static void run_step(runner *run, ps_step step)
{
    const ps_backend_ops *ops = run->backend->ops;
    static ps_sampled sampled[MAX_ROWS];
    ps_error error;
    step.spans = run->spans;
    step.n_spans = run->n_spans;
    run->n_spans = run->n_rows = run->n_outputs = 0;
    if (ops->submit(run->backend, &step, &error) != PS_OK ||
        (!step.drafts && ops->collect(run->backend, sampled, &error) != PS_OK))
        fail_msg("%s", error.message);
    for (const ps_span *span = step.spans; span < step.spans + step.n_spans; span++) {
        run->n_rows += span->n_rows;
        run->n_outputs += span->n_outputs;
    }
    for (int32_t i = 0; i < run->n_outputs; i++)
        assert_int_equal(ops->read_logits(run->backend, i, run->logits[i], &error), PS_OK);
}

static void run_span(runner *run, int32_t slot, int32_t first, int32_t n_rows, int32_t n_outputs)
{
    add_span(run, slot, first, n_rows, n_outputs);
    run_step(run, (ps_step){0});
}

static ps_cpu *cpu_of(const runner *run)
{
    return (ps_cpu *)run->backend;
}

static bool choices_equal(const int32_t *first, const int32_t *second)
{
    return memcmp(first, second, (1 + first[0]) * sizeof *first) == 0;
}

static void assert_near(const float *found, const float *expected)
{
    assert_true(ps_conformance_error(found, expected, VOCAB_SIZE) < PS_CPU_TOLERANCE);
}

/* Past one batch of rows, one task of positions and one chunk of the softmax. With a single index
 * head, half of all scores tie at 0 or -0. */
static void test_a_long_context_gets_the_choices_of_ref(void **state)
{
    select_kernels(state);
    const char *const configs[] = {SPARSE(15, false), SPARSE(1, false)};
    for (size_t i = 0; i < PS_COUNT(configs); i++) {
        runner *run = open_runner(configs[i], false, (ps_settings){.threads = 3});
        runner *ref = open_runner(configs[i], true, (ps_settings){0});
        for (int32_t first = 0, n_rows; first < 330; first += n_rows) {
            n_rows = first < 300 ? MAX_ROWS : 1 + first % 7;
            run_span(run, 1, first, n_rows, n_rows);
            run_span(ref, 1, first, n_rows, n_rows);
            for (int32_t row = 0; row < n_rows; row++) {
                assert_true(choices_equal(ps_ref_row_choice((ps_ref *)ref->backend, row),
                                          ps_cpu_row_choice(cpu_of(run), row)));
                assert_near(run->logits[row], ref->logits[row]);
            }
        }
        close_runner(run);
        close_runner(ref);
    }
}

static const ps_cpu_kernels *counted;
static atomic_int n_keys_read;

static void count_keys(const ps_cpu_attention *layer, const ps_cpu_index_rows *rows,
                       int32_t first_position, int32_t end_position)
{
    n_keys_read += end_position - first_position;
    counted->score_index(layer, rows, first_position, end_position);
}

/* Three sequences verify n, 9 - n and 1 rows. The first two end just past a page's edge. */
static void verify_rows(runner *run, int32_t next_n, int32_t most_native)
{
    const int32_t n_rows[N_SLOTS] = {next_n, 9 - next_n, 1};
    const int32_t ends[N_SLOTS] = {256 + (next_n + 1) / 2, 97, 128};
    int32_t n_expected = 0;
    for (int32_t slot = 0; slot < N_SLOTS; slot++) {
        const int32_t n = n_rows[slot];
        add_span(run, slot, ends[slot] - n, n, n)->drafts.n_drafts = n - 1;
        n_expected += n <= most_native ? ends[slot] : n * ends[slot] - n * (n - 1) / 2;
    }
    n_keys_read = 0;
    run_step(run, (ps_step){0});
    assert_int_equal(n_keys_read, n_expected);
}

static void assert_same_step(const runner *first, const runner *second)
{
    const ps_cpu *one = cpu_of(first), *other = cpu_of(second);
    assert_memory_equal(first->logits, second->logits, first->n_outputs * sizeof first->logits[0]);
    for (int32_t row = 0; row < first->n_rows; row++) {
        const size_t start = row * one->memory.latent.rank_stride;
        assert_memory_equal(one->memory.latent.ranks + start, other->memory.latent.ranks + start,
                            (one->memory.rows[row].position + 1) * sizeof(uint32_t));
        assert_true(choices_equal(ps_cpu_row_choice(one, row), ps_cpu_row_choice(other, row)));
    }
}

static void test_native_reads_keys_once_and_agrees_with_flattened(void **state)
{
    select_kernels(state);
    static ps_cpu_kernels counting;
    counting = *(counted = tested);
    counting.score_index = count_keys;
    tested = &counting;
    const int32_t most_native[] = {8, 3, 1};
    runner *runs[PS_COUNT(most_native)];
    for (size_t i = 0; i < PS_COUNT(runs); i++) {
        const ps_settings settings = {.indexer_native_rows = most_native[i],
                                      .threads = 1 + (int64_t)i};
        runs[i] = open_runner(SPARSE(15, false), false, settings);
        for (int32_t slot = 0; slot < N_SLOTS; slot++)
            for (int32_t first = 0; first < (slot ? 128 : 256); first += 64)
                run_span(runs[i], slot, first, 64, 0);
    }
    for (int32_t next_n = 1; next_n <= 8; next_n++)
        for (size_t i = 0; i < PS_COUNT(runs); i++) {
            verify_rows(runs[i], next_n, most_native[i]);
            assert_same_step(runs[0], runs[i]);
        }
    for (size_t i = 0; i < PS_COUNT(runs); i++)
        close_runner(runs[i]);
}

/* ---- The MTP layer ---- */

enum { N_ROUNDS = 8, DEPTH = 4 };

typedef struct {
    float logits[VOCAB_SIZE];
    int32_t choice[1 + TOP_K];
} draft;

typedef struct {
    draft at[N_SLOTS][N_ROUNDS][DEPTH];
} draft_table;

/* The slots' prompts share each step, and the layer takes their hidden states by row. */
static void fill_drafter(runner *run, int32_t first_slot, int32_t end_slot, int32_t n_prompt)
{
    enum { ROWS = 32 };
    for (int32_t first = 0; first < n_prompt; first += ROWS) {
        for (int32_t slot = first_slot; slot < end_slot; slot++)
            add_span(run, slot, first, ROWS, 0);
        run_step(run, (ps_step){0});
        for (int32_t slot = end_slot - 1; slot >= first_slot; slot--)
            add_span(run, slot, first + 1, ROWS, 0)->drafts = (ps_span_drafts){
                .recalls_rows = true, .first_kept_row = (slot - first_slot) * ROWS};
        run_step(run, (ps_step){.drafts = true});
    }
}

/* In each round the target runs 8 rows, of which only some stand. The layer catches up with those
 * from the states kept by slot, and then goes on from its own. */
static void run_drafts(runner *run, bool is_ref, int32_t first_slot, int32_t end_slot,
                       draft_table *table)
{
    int32_t ends[N_SLOTS] = {64, 64, 64};
    fill_drafter(run, first_slot, end_slot, ends[0]);
    for (int32_t round = 0; round < N_ROUNDS; round++) {
        for (int32_t slot = first_slot; slot < end_slot; slot++)
            add_span(run, slot, ends[slot], PS_KEPT_POSITIONS, PS_KEPT_POSITIONS);
        run_step(run, (ps_step){0});
        for (int32_t depth = 0; depth < DEPTH; depth++) {
            for (int32_t slot = first_slot; slot < end_slot; slot++) {
                const int32_t n_rows = depth ? 1 : 1 + (round + 3 * slot) % PS_KEPT_POSITIONS;
                add_span(run, slot, ends[slot] + PS_MAX(depth, 1), n_rows, 1);
                ends[slot] += depth ? 0 : n_rows;
            }
            const bool reuses = depth && run->opened.plan.drafts_reuse_choices;
            run_step(run, (ps_step){.drafts = true, .reuses_choices = reuses});
            for (int32_t slot = first_slot; slot < end_slot; slot++) {
                draft *made = &table->at[slot][round][depth];
                const int32_t *choice =
                    is_ref ? ps_ref_slot_choice((ps_ref *)run->backend, &(ps_span){.slot = slot})
                           : ps_cpu_slot_choice(cpu_of(run), slot);
                memcpy(made->logits, run->logits[slot - first_slot], sizeof made->logits);
                memcpy(made->choice, choice, (1 + choice[0]) * sizeof *choice);
            }
        }
    }
}

/* This indexer comes after the float16 cache, so now and then it decides a near-tie the other way.
 * The rest of such a round isn't compared. */
static void check_drafts(const char *config)
{
    draft_table *tables = test_calloc(3, sizeof *tables);
    draft_table *expected = tables, *together = tables + 1, *alone = tables + 2;
    runner *ref = open_runner(config, true, (ps_settings){0});
    runner *run = open_runner(config, false, (ps_settings){.threads = 2});
    run_drafts(ref, true, 0, N_SLOTS, expected);
    run_drafts(run, false, 0, N_SLOTS, together);
    for (int32_t slot = 0; slot < N_SLOTS; slot++)
        run_drafts(run, false, slot, slot + 1, alone);
    assert_memory_equal(alone, together, sizeof *alone);

    int32_t n_compared = 0;
    for (int32_t i = 0; i < N_SLOTS * N_ROUNDS; i++) {
        const draft *found = together->at[i % N_SLOTS][i / N_SLOTS];
        const draft *wanted = expected->at[i % N_SLOTS][i / N_SLOTS];
        for (int32_t j = 0; j < DEPTH && choices_equal(wanted[j].choice, found[j].choice); j++) {
            assert_near(found[j].logits, wanted[j].logits);
            n_compared++;
        }
    }
    assert_in_range(n_compared, N_SLOTS * N_ROUNDS * DEPTH * 2 / 3, INT32_MAX);
    close_runner(run);
    close_runner(ref);
    test_free(tables);
}

static void test_drafts_are_those_of_ref_in_any_batch(void **state)
{
    select_kernels(state);
    check_drafts(SPARSE(15, false));
    check_drafts(SPARSE(15, true));
}

/* ---- Benchmarks and memory ---- */

static void test_a_filled_cache_can_be_decoded_from_and_scored_again(void **state)
{
    (void)state;
    enum { FIRST = 300 };
    select_best_kernels();
    runner *run = open_runner(SPARSE(15, false), false, (ps_settings){.threads = 2});
    uint32_t *ranks = cpu_of(run)->memory.latent.ranks, scored[FIRST + 1];
    ps_error error;
    assert_int_equal(run->backend->ops->fill_cache(run->backend, &error), PS_OK);
    run_span(run, 2, FIRST, 1, 1);
    for (int32_t i = 0; i < VOCAB_SIZE; i++)
        assert_true(isfinite(run->logits[0][i]));
    assert_in_range(ps_cpu_row_choice(cpu_of(run), 0)[TOP_K], 2 * TOP_K, FIRST); /* not all tie */

    memcpy(scored, ranks, sizeof scored);
    memset(ranks, 0, sizeof scored);
    add_span(run, 2, FIRST, 1, 0)->tokens++;
    run_step(run, (ps_step){.scores_only = true});
    assert_memory_equal(ranks, scored, sizeof scored);
    close_runner(run);
}

static void test_memory_is_linear_in_the_context_at_any_size_of_step(void **state)
{
    (void)state;
    select_best_kernels();
    runner *run = open_runner(SPARSE(15, false), false, (ps_settings){.threads = 1});
    const ps_backend *backend = run->backend;
    ps_limits limits = LIMITS;
    limits.max_rows = 4096;
    const ps_footprint small = backend->ops->footprint(backend, &run->opened.plan, &limits);
    limits.max_positions += 1 << 20;
    const ps_footprint large = backend->ops->footprint(backend, &run->opened.plan, &limits);
    assert_int_equal(large.scratch - small.scratch, (1 << 20) * sizeof(float) * 64);
    /* Three layers' 40 + 8 halves, and two indexers' 21 codes and a scale, before padding. */
    const size_t position_bytes = small.cache / limits.n_pages / PS_PAGE_TOKENS;
    assert_in_range(position_bytes, 3 * 96 + 2 * 25, 3 * 128 + 2 * 26);
    close_runner(run);
}

#define TESTS_IN(set)                                                                              \
    TEST_IN(set, test_queries_round_to_the_nearest_code),                                          \
        TEST_IN(set, test_the_best_are_chosen_and_ties_go_to_the_lower_position),                  \
        TEST_IN(set, test_a_long_context_gets_the_choices_of_ref),                                 \
        TEST_IN(set, test_native_reads_keys_once_and_agrees_with_flattened),                       \
        TEST_IN(set, test_drafts_are_those_of_ref_in_any_batch), TEST_IN(set, test_conforms)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_EVERY_SET(TESTS_IN),
        cmocka_unit_test(test_released_shapes_conform),
        cmocka_unit_test(test_a_filled_cache_can_be_decoded_from_and_scored_again),
        cmocka_unit_test(test_memory_is_linear_in_the_context_at_any_size_of_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
