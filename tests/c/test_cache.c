/* The page cache's book-keeping. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "cache/cache.h"

enum { PAGE = PS_PAGE_TOKENS, MAX_PAGES = 8 };

typedef struct {
    int32_t tokens[MAX_PAGES * PAGE], n_tokens;
    int32_t pages[MAX_PAGES], window_pages[MAX_PAGES];
    ps_page_table table;
} sequence;

static ps_cache *create(int32_t n_pages, int32_t n_snapshots)
{
    return ps_cache_create(&(ps_limits){.n_pages = n_pages, .n_snapshots = n_snapshots}, 0);
}

/* Each letter stands for one page of tokens. */
static void spell(sequence *s, const char *letters)
{
    *s = (sequence){.table = {.pages = s->pages, .window_pages = s->window_pages}};
    for (; *letters; letters++)
        for (int i = 0; i < PAGE; i++)
            s->tokens[s->n_tokens++] = (unsigned char)*letters;
}

static void compute(ps_cache *cache, sequence *s)
{
    assert_true(ps_cache_reserve(cache, &s->table, s->n_tokens));
    ps_cache_commit(cache, &s->table, s->n_tokens - s->table.n_committed);
    ps_cache_publish(cache, &s->table, s->tokens, s->n_tokens);
}

static void leave_in_cache(ps_cache *cache, const char *letters)
{
    sequence s;
    spell(&s, letters);
    compute(cache, &s);
    ps_cache_release(cache, &s.table);
}

static int32_t matched_pages(ps_cache *cache, const char *letters)
{
    sequence s;
    spell(&s, letters);
    ps_cache_match(cache, &s.table, s.tokens, s.n_tokens);
    const int32_t n_pages = s.table.n_pages;
    assert_int_equal(s.table.n_committed, n_pages * PAGE);
    ps_cache_release(cache, &s.table);
    return n_pages;
}

static void a_page_matches_only_after_its_own_prefix(void **state)
{
    (void)state;
    ps_cache *cache = create(8, 0);
    leave_in_cache(cache, "abc");
    leave_in_cache(cache, "x");
    assert_int_equal(matched_pages(cache, "abcd"), 3);
    assert_int_equal(matched_pages(cache, "abx"), 2);
    assert_int_equal(matched_pages(cache, "bc"), 0);
    assert_int_equal(matched_pages(cache, "xb"), 1);
    ps_cache_destroy(cache);
}

static void a_shared_bucket_is_not_a_hit(void **state)
{
    (void)state;
    ps_cache *cache = create(1, 0); /* and so one bucket */
    leave_in_cache(cache, "a");
    assert_int_equal(matched_pages(cache, "b"), 0);
    assert_int_equal(matched_pages(cache, "aa"), 1);
    ps_cache_destroy(cache);
}

static void only_whole_committed_pages_are_published(void **state)
{
    (void)state;
    ps_cache *cache = create(4, 0);
    sequence s;
    spell(&s, "abc");
    assert_true(ps_cache_reserve(cache, &s.table, 3 * PAGE));
    ps_cache_commit(cache, &s.table, 3 * PAGE - 1);
    ps_cache_publish(cache, &s.table, s.tokens, 2 * PAGE - 1);
    assert_int_equal(matched_pages(cache, "abc"), 1);
    ps_cache_publish(cache, &s.table, s.tokens, 3 * PAGE);
    assert_int_equal(matched_pages(cache, "abc"), 2);
    assert_int_equal(ps_cache_free_pages(cache), 1);
    ps_cache_destroy(cache);
}

static void eviction_takes_the_end_of_the_least_recently_used(void **state)
{
    (void)state;
    ps_cache *cache = create(4, 0);
    leave_in_cache(cache, "ab");
    leave_in_cache(cache, "cd");
    assert_int_equal(matched_pages(cache, "ab"), 2);
    leave_in_cache(cache, "e");
    assert_int_equal(matched_pages(cache, "ab"), 2);
    assert_int_equal(matched_pages(cache, "cd"), 1);
    ps_cache_destroy(cache);
}

static void blank_pages_go_before_untouched_and_cached_ones(void **state)
{
    (void)state;
    ps_cache *cache = create(8, 0);
    leave_in_cache(cache, "a");
    sequence s;
    spell(&s, "");
    for (int round = 0; round < 3; round++) {
        assert_true(ps_cache_reserve(cache, &s.table, 2 * PAGE));
        assert_in_range(s.pages[0], 1, 2);
        assert_in_range(s.pages[1], 1, 2);
        ps_cache_release(cache, &s.table);
    }
    assert_int_equal(matched_pages(cache, "a"), 1);
    ps_cache_destroy(cache);
}

static void idle_pages_beyond_their_limit_go_before_untouched_ones(void **state)
{
    (void)state;
    ps_cache *cache = create(8, 0);
    ps_cache_limit_idle_pages(cache, 2);
    leave_in_cache(cache, "a");
    leave_in_cache(cache, "b");
    leave_in_cache(cache, "c");
    assert_int_equal(matched_pages(cache, "a"), 0);
    assert_int_equal(matched_pages(cache, "b"), 1);
    leave_in_cache(cache, "12345678");
    assert_int_equal(matched_pages(cache, "12345678"), 8);
    ps_cache_destroy(cache);
}

static void a_refused_reservation_changes_nothing(void **state)
{
    (void)state;
    ps_cache *cache = create(2, 0);
    leave_in_cache(cache, "ab");
    sequence s;
    spell(&s, "");
    assert_false(ps_cache_reserve(cache, &s.table, 2 * PAGE + 1));
    assert_int_equal(s.table.n_pages, 0);
    assert_int_equal(matched_pages(cache, "ab"), 2);
    ps_cache_destroy(cache);
}

static void a_prefix_computed_twice_is_kept_once(void **state)
{
    (void)state;
    ps_cache *cache = create(6, 0);
    sequence first, second;
    spell(&first, "abc");
    spell(&second, "abd");
    compute(cache, &first);
    compute(cache, &second);
    assert_memory_equal(first.pages, second.pages, 2 * sizeof(int32_t));
    assert_int_equal(ps_cache_free_pages(cache), 2);
    ps_cache_release(cache, &first.table);
    assert_int_equal(ps_cache_free_pages(cache), 3);
    leave_in_cache(cache, "xyz");
    ps_cache_release(cache, &second.table);
    assert_int_equal(matched_pages(cache, "abd"), 3);
    assert_int_equal(ps_cache_free_pages(cache), 6);
    ps_cache_destroy(cache);
}

static void withdrawing_spares_what_others_hold_or_continue(void **state)
{
    (void)state;
    ps_cache *cache = create(8, 0);
    sequence failed, other;
    leave_in_cache(cache, "ax");
    spell(&failed, "abc");
    spell(&other, "ab");
    compute(cache, &failed);
    compute(cache, &other);
    ps_cache_withdraw(cache, &failed.table);
    ps_cache_release(cache, &failed.table);
    assert_int_equal(matched_pages(cache, "abc"), 2);
    ps_cache_withdraw(cache, &other.table);
    ps_cache_release(cache, &other.table);
    assert_int_equal(matched_pages(cache, "abc"), 1);
    assert_int_equal(matched_pages(cache, "ax"), 2);
    leave_in_cache(cache, "12345678");
    assert_int_equal(ps_cache_free_pages(cache), 8);
    ps_cache_destroy(cache);
}

/* ---- Snapshots ---- */

/* Leaves the pages in the cache with a snapshot at their end, and gives its number. */
static int32_t leave_snapshot(ps_cache *cache, const char *letters, ps_snapshot_kind kind)
{
    sequence s;
    spell(&s, letters);
    compute(cache, &s);
    const int32_t snapshot = ps_cache_claim_snapshot(cache);
    assert_int_not_equal(snapshot, PS_NO_SNAPSHOT);
    ps_cache_publish_snapshot(cache, &s.table, snapshot, s.n_tokens, kind);
    ps_cache_release(cache, &s.table);
    return snapshot;
}

static void a_match_ends_at_a_snapshot_and_names_the_fork(void **state)
{
    (void)state;
    ps_cache *cache = create(8, 2);
    leave_in_cache(cache, "abcde");
    assert_int_equal(matched_pages(cache, "abcde"), 0);
    const int32_t early = leave_snapshot(cache, "ab", PS_SNAPSHOT_LASTING);
    leave_snapshot(cache, "abcd", PS_SNAPSHOT_LASTING);
    sequence s;
    spell(&s, "abcx");
    assert_int_equal(ps_cache_match(cache, &s.table, s.tokens, s.n_tokens), 3 * PAGE);
    assert_true(s.table.restores && s.table.restore_from == early);
    assert_int_equal(s.table.n_committed, 2 * PAGE);
    assert_int_equal(ps_cache_free_pages(cache), 6);
    ps_cache_release(cache, &s.table);
    spell(&s, "abcdef"); /* it only goes on where the other ended */
    assert_int_equal(ps_cache_match(cache, &s.table, s.tokens, s.n_tokens), 0);
    assert_int_equal(s.table.n_committed, 4 * PAGE);
    ps_cache_destroy(cache);
}

static void a_snapshot_is_pinned_until_its_restorers_commit_or_leave(void **state)
{
    (void)state;
    ps_cache *cache = create(8, 1);
    const int32_t snapshot = leave_snapshot(cache, "a", PS_SNAPSHOT_ROLLING);
    sequence both[2];
    for (int i = 0; i < 2; i++) {
        spell(&both[i], "ab");
        ps_cache_match(cache, &both[i].table, both[i].tokens, both[i].n_tokens);
    }
    compute(cache, &both[0]);
    assert_false(both[0].table.restores);
    assert_int_equal(ps_cache_claim_snapshot(cache), PS_NO_SNAPSHOT);
    ps_cache_release(cache, &both[1].table);
    assert_int_equal(ps_cache_claim_snapshot(cache), snapshot);
    assert_int_equal(matched_pages(cache, "ab"), 0);
    assert_int_equal(ps_cache_claim_snapshot(cache), PS_NO_SNAPSHOT);
    ps_cache_discard_snapshot(cache, snapshot);
    assert_int_equal(ps_cache_count_snapshots(cache).n_in_use, 0);
    ps_cache_destroy(cache);
}

static void superseded_snapshots_go_first_and_then_the_least_recently_used(void **state)
{
    (void)state;
    ps_cache *cache = create(8, 4);
    const int32_t used = leave_snapshot(cache, "x", PS_SNAPSHOT_LASTING);
    const int32_t unused = leave_snapshot(cache, "y", PS_SNAPSHOT_LASTING);
    const int32_t waypoint = leave_snapshot(cache, "a", PS_SNAPSHOT_WAYPOINT);
    const int32_t rolling = leave_snapshot(cache, "ab", PS_SNAPSHOT_ROLLING);
    assert_int_equal(matched_pages(cache, "x"), 1);
    assert_int_equal(leave_snapshot(cache, "abc", PS_SNAPSHOT_ROLLING), waypoint);
    assert_int_equal(ps_cache_count_snapshots(cache).n_stored, 3);
    assert_int_equal(ps_cache_count_snapshots(cache).n_evicted, 0);
    assert_int_equal(ps_cache_claim_snapshot(cache), rolling);
    assert_int_equal(ps_cache_claim_snapshot(cache), unused);
    assert_int_equal(ps_cache_claim_snapshot(cache), used);
    assert_int_equal(ps_cache_count_snapshots(cache).n_evicted, 2);
    ps_cache_destroy(cache);
}

static void a_page_has_one_snapshot_and_takes_it_along(void **state)
{
    (void)state;
    ps_cache *cache = create(3, 4);
    leave_snapshot(cache, "a", PS_SNAPSHOT_LASTING);
    leave_snapshot(cache, "a", PS_SNAPSHOT_ROLLING);
    leave_snapshot(cache, "ab", PS_SNAPSHOT_LASTING);
    assert_int_equal(ps_cache_count_snapshots(cache).n_stored, 2);
    leave_in_cache(cache, "xy"); /* "y" is on the page that held "b" */
    assert_int_equal(matched_pages(cache, "xy"), 0);
    assert_int_equal(matched_pages(cache, "ab"), 1);
    assert_int_equal(ps_cache_count_snapshots(cache).n_stored, 1);
    assert_int_equal(ps_cache_count_snapshots(cache).n_in_use, 0);
    ps_cache_destroy(cache);
}

/* ---- Window pages ---- */

/* A page's first row sees the two pages before it. */
static ps_cache *create_with_windows(int32_t n_window_pages)
{
    return ps_cache_create(&(ps_limits){.n_pages = 32, .n_window_pages = n_window_pages},
                           2 * PAGE + 1);
}

/* Computes a page at a time, with a branch after `n_before_branch` of them. */
static void slide_through(ps_cache *cache, const char *letters, int32_t n_before_branch)
{
    sequence s;
    spell(&s, letters);
    s.table.branches[0] = (ps_branch){n_before_branch * PAGE, n_before_branch * PAGE};
    assert_true(ps_cache_reserve(cache, &s.table, s.n_tokens));
    for (int32_t end = PAGE; end <= s.n_tokens; end += PAGE) {
        assert_true(ps_cache_window_room(cache, &s.table) >= end);
        ps_cache_reserve_window(cache, &s.table, end);
        ps_cache_commit(cache, &s.table, PAGE);
        ps_cache_publish(cache, &s.table, s.tokens, end);
        ps_cache_slide_window(cache, &s.table, end);
        assert_in_range(s.table.window_end - s.table.window_begin, 1, 2);
    }
    ps_cache_release(cache, &s.table);
}

static void a_match_ends_where_a_whole_window_is_left(void **state)
{
    (void)state;
    ps_cache *cache = create_with_windows(4);
    slide_through(cache, "abcdefgh", 0);
    assert_int_equal(matched_pages(cache, "abcdefgh"), 8);
    assert_int_equal(matched_pages(cache, "abcdefx"), 6);
    assert_int_equal(matched_pages(cache, "abcdex"), 0);
    assert_int_equal(ps_cache_free_window_pages(cache), 4);
    ps_cache_destroy(cache);
}

static void the_windows_of_a_branch_and_of_an_end_outlast_those_that_were_passed(void **state)
{
    (void)state;
    ps_cache *cache = create_with_windows(7);
    slide_through(cache, "abcdefgh", 3);
    slide_through(cache, "12345678", 0);
    assert_int_equal(matched_pages(cache, "abcdefgx"), 3);
    assert_int_equal(matched_pages(cache, "abcdefgh"), 8);
    ps_cache_destroy(cache);
}

static void computing_a_prefix_again_gives_its_pages_their_windows_back(void **state)
{
    (void)state;
    ps_cache *cache = create_with_windows(3);
    slide_through(cache, "abcdefgh", 0);
    assert_int_equal(matched_pages(cache, "abcd"), 0);
    slide_through(cache, "abcd", 0);
    assert_int_equal(matched_pages(cache, "abcdefgh"), 4);
    ps_cache_destroy(cache);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_page_matches_only_after_its_own_prefix),
        cmocka_unit_test(a_shared_bucket_is_not_a_hit),
        cmocka_unit_test(only_whole_committed_pages_are_published),
        cmocka_unit_test(eviction_takes_the_end_of_the_least_recently_used),
        cmocka_unit_test(blank_pages_go_before_untouched_and_cached_ones),
        cmocka_unit_test(idle_pages_beyond_their_limit_go_before_untouched_ones),
        cmocka_unit_test(a_refused_reservation_changes_nothing),
        cmocka_unit_test(a_prefix_computed_twice_is_kept_once),
        cmocka_unit_test(withdrawing_spares_what_others_hold_or_continue),
        cmocka_unit_test(a_match_ends_at_a_snapshot_and_names_the_fork),
        cmocka_unit_test(a_snapshot_is_pinned_until_its_restorers_commit_or_leave),
        cmocka_unit_test(superseded_snapshots_go_first_and_then_the_least_recently_used),
        cmocka_unit_test(a_page_has_one_snapshot_and_takes_it_along),
        cmocka_unit_test(a_match_ends_where_a_whole_window_is_left),
        cmocka_unit_test(the_windows_of_a_branch_and_of_an_end_outlast_those_that_were_passed),
        cmocka_unit_test(computing_a_prefix_again_gives_its_pages_their_windows_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
