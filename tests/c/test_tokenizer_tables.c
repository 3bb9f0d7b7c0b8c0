/* A file that knew where its tokens and merges land could crowd them, and take quadratic time to
 * load. So no two loads may lay them out alike. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "text/tokenizer/pipeline.h"

/* The letters, and every pair of them with its merge. */
static ps_tokenizer *create_pairs(void)
{
    ps_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    assert_non_null(tokenizer);
    ps_vocabulary *vocabulary = &tokenizer->vocabulary;
    ps_error error;
    int64_t id = 0;
    for (; id < 26; id++) {
        const ps_slice letter = {&(char){(char)('a' + id)}, 1};
        assert_int_equal(ps_vocabulary_add(vocabulary, letter, id, &error), PS_OK);
    }
    for (int i = 0; i < 26 * 26; i++) {
        const char letters[] = {(char)('a' + i / 26), (char)('a' + i % 26)};
        const ps_slice pair = {letters, sizeof letters};
        assert_int_equal(ps_vocabulary_add(vocabulary, pair, id++, &error), PS_OK);
        assert_int_equal(ps_bpe_add_merge(tokenizer, pair, 1, &error), PS_OK);
    }
    assert_int_equal(ps_bpe_prepare(tokenizer, &error), PS_OK);
    return tokenizer;
}

static void each_load_has_its_own_layout(void **state)
{
    (void)state;
    ps_tokenizer *a = create_pairs(), *b = create_pairs();
    assert_memory_not_equal(a->vocabulary.slots, b->vocabulary.slots,
                            a->vocabulary.n_slots * sizeof *a->vocabulary.slots);
    assert_memory_not_equal(a->bpe.slots, b->bpe.slots, a->bpe.n_slots * sizeof *a->bpe.slots);
    ps_tokenizer_destroy(a);
    ps_tokenizer_destroy(b);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_load_has_its_own_layout)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
