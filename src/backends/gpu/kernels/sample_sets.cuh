/* Two sets of candidate keys that the sampler's chain runs on: a short list in one block, and a
 * whole row that many blocks share. Every thread calls, and gets the same result from:
 *
 *   total(visit)       the Totals after visit(key, totals) for each key
 *   cut(limit, grade)  a floor under the ranks that are kept, from the highest down, while the
 *                      weight before them is below the limit; the total weight must reach it */
#ifndef PS_BACKENDS_GPU_SAMPLE_SETS_CUH
#define PS_BACKENDS_GPU_SAMPLE_SETS_CUH

#include "backends/gpu/kernels/sample.cuh"

struct Totals {
    Word count, sum, second_sum, largest;

    DEVICE_FN void offer(Word value)
    {
        largest = Max()(largest, value);
    }
};

struct AddTotals {
    DEVICE_FN Totals operator()(const Totals &a, const Totals &b) const
    {
        return {a.count + b.count, a.sum + b.sum, a.second_sum + b.second_sum,
                Max()(a.largest, b.largest)};
    }
};

DEVICE_FN Totals shuffle_xor(const Totals &own, int distance, int width)
{
    return {shuffle_xor((uint32_t)own.count, distance, width),
            shuffle_xor(own.sum, distance, width), shuffle_xor(own.second_sum, distance, width),
            shuffle_xor(own.largest, distance, width)};
}

/* What grade(key) returns. Ranks are distinct, but for 0, which leaves a key out of the cut. */
struct Grade {
    Word rank, weight;
};

struct CountKeys {
    DEVICE_FN Grade operator()(Word key) const
    {
        return {key, 1};
    }
};

/* At most a key for each thread, compared with all the others. */
struct ShortList {
    Word key; /* 0 for none */
    int size;

    template <class Visit>
    DEVICE_FN Totals total(Visit visit) const
    {
        Totals own = {};
        if (key)
            visit(key, own);
        return reduce_block<SAMPLE_THREADS>(own, AddTotals());
    }

    /* The weight of the keys that outrank this thread's. */
    DEVICE_FN Word weight_before(Grade own) const
    {
        SHARED(Grade[SAMPLE_THREADS], grades);
        __syncthreads();
        grades[threadIdx.x] = own;
        __syncthreads();
        Word before = 0;
        if (own.rank) {
#pragma unroll 4
            for (int i = 0; i < size; i++)
                before += grades[i].rank > own.rank ? grades[i].weight : 0;
        }
        return before;
    }

    template <class GradeKey>
    DEVICE_FN Word cut(Word limit, GradeKey grade) const
    {
        SHARED(Word, found);
        const Grade own = key ? grade(key) : Grade{};
        const Word before = weight_before(own);
        if (own.rank && before < limit && before + own.weight >= limit)
            found = own.rank;
        __syncthreads();
        return found;
    }
};

/* The largest k for which list_best is quick. */
constexpr int MAX_LISTED_BEST = SAMPLE_THREADS / 2;

/* Lists the keys from `floor` up, or as many of them as fit. Returns more than
 * SAMPLE_THREADS when they don't. */
DEVICE_FN int list_keys(const LogitRow &row, Word floor, ShortList &list)
{
    SHARED(Word[SAMPLE_THREADS], keys);
    SHARED(int[SAMPLE_THREADS], chunks);
    SHARED(int, n_chunks);
    SHARED(int, n_keys);
    const auto add = [&](Word key) {
        if (key < floor)
            return;
        const int index = atomicAdd(&n_keys, 1);
        if (index < SAMPLE_THREADS)
            keys[index] = key;
    };
    __syncthreads();
    if (threadIdx.x == 0)
        n_keys = n_chunks = 0;
    __syncthreads();
    /* Few chunks have a second key that high, and only those are read again. */
#pragma unroll 1
    for (int chunk = threadIdx.x; chunk < row.n_chunks; chunk += SAMPLE_THREADS) {
        const ps_gpu_chunk_summary summary = row.summaries[chunk];
        if (ps_sample_key(summary.second_logit, 0) < floor) {
            add(summary.best_key);
        } else if (summary.best_key >= floor) {
            const int index = atomicAdd(&n_chunks, 1);
            if (index < SAMPLE_THREADS)
                chunks[index] = chunk;
            else
                add(summary.best_key); /* with a key from each listed chunk, the list overflows */
        }
    }
    __syncthreads();
#pragma unroll 1
    for (int i = team_index(); i < min(n_chunks, SAMPLE_THREADS); i += BLOCK_CHUNKS)
        row.for_run(chunks[i], add);
    __syncthreads();
    list = {(int)threadIdx.x < n_keys ? keys[threadIdx.x] : 0, min(n_keys, SAMPLE_THREADS)};
    return n_keys;
}

/* A list that holds the row's best k keys, and some more. The k-th best of any keys is at most the
 * row's k-th best. Taken over the best keys of 3k sets of chunks, it lets about 1.2k keys by. */
DEVICE_FN ShortList list_best(const LogitRow &row, int k)
{
    ShortList list = {0, min(min(row.n_chunks, SAMPLE_THREADS), 3 * k)};
    if ((int)threadIdx.x < list.size)
#pragma unroll 2
        for (int chunk = threadIdx.x; chunk < row.n_chunks; chunk += list.size)
            list.key = Max()(list.key, row.best_key(chunk));
    while (list_keys(row, list.size >= k ? list.cut(k, CountKeys()) : 1, list) > SAMPLE_THREADS) {
    }
    return list;
}

/* All of a row's blocks run the same chain. In each pass over the row they take parts by ticket,
 * add their results in memory, and wait for the last part. A block waits only for parts that
 * running blocks have taken, so it doesn't matter how many of them the device runs at once. */
struct SharedRow {
    const LogitRow &row;
    ps_gpu_pass *pass; /* the next one, cleared */

    /* Calls work(this team's chunk) for the block's parts, and returns the finished pass. */
    template <class Work>
    DEVICE_FN const volatile ps_gpu_pass &run_pass(Work work)
    {
        SHARED(int, part);
        const int n_parts = PS_CEIL_DIV(row.n_chunks, BLOCK_CHUNKS);
        for (bool has_worked = false;; has_worked = true) {
            __threadfence();
            __syncthreads();
            if (threadIdx.x == 0) {
                part = atomicAdd(&pass->n_taken, 1);
                if (has_worked)
                    atomicAdd(&pass->n_done, 1);
                while (part >= n_parts && *(volatile int32_t *)&pass->n_done < n_parts) {
                }
                __threadfence();
            }
            __syncthreads();
            if (part >= n_parts)
                return *pass++;
            if (part == 0)
                clear_pass(pass + 1);
            work(part * BLOCK_CHUNKS + team_index());
        }
    }

    template <class Visit>
    DEVICE_FN Totals total(Visit visit)
    {
        const volatile ps_gpu_pass &done = run_pass([&](int chunk) {
            Totals own = {};
            row.for_run(chunk, [&](Word key) { visit(key, own); });
            own = reduce_block<SAMPLE_THREADS>(own, AddTotals());
            if (threadIdx.x == 0) {
                atomicAdd(&pass->counts[0], (uint32_t)own.count);
                atomicAdd(&pass->sums[0], own.sum);
                atomicAdd(&pass->sums[1], own.second_sum);
                atomicMax(&pass->sums[2], own.largest);
            }
        });
        return {done.counts[0], done.sums[0], done.sums[1], done.sums[2]};
    }

    /* Adds a part's ranks that start with `prefix` to the pass, by their byte at `shift`. */
    template <class GradeKey>
    DEVICE_FN void add_to_histogram(int chunk, Word prefix, int shift, GradeKey grade)
    {
        /* Shared memory adds 32 bits at a time. A weight's two halves can't overflow in a part. */
        constexpr int HALF_BITS = 20;
        SHARED(uint32_t[256], counts);
        SHARED(uint32_t[256], lows);
        SHARED(uint32_t[256], highs);
        static_assert(SAMPLE_THREADS == 256, "a thread for each value of a byte");
        counts[threadIdx.x] = lows[threadIdx.x] = highs[threadIdx.x] = 0;
        __syncthreads();
        row.for_run(chunk, [&](Word key) {
            const Grade own = grade(key);
            if (!own.rank || (own.rank ^ prefix) >> shift >= 256)
                return;
            const int byte = own.rank >> shift & 255;
            atomicAdd(&counts[byte], 1u);
            atomicAdd(&lows[byte], (uint32_t)(own.weight % (1 << HALF_BITS)));
            atomicAdd(&highs[byte], (uint32_t)(own.weight >> HALF_BITS));
        });
        __syncthreads();
        if (counts[threadIdx.x]) {
            atomicAdd(&pass->counts[threadIdx.x], counts[threadIdx.x]);
            atomicAdd(&pass->sums[threadIdx.x],
                      ((Word)highs[threadIdx.x] << HALF_BITS) + lows[threadIdx.x]);
        }
    }

    /* Finds one byte of the rank after another, until a single key is left. */
    template <class GradeKey>
    DEVICE_FN Word cut(Word limit, GradeKey grade)
    {
        SHARED(Word, found_byte);
        SHARED(Word, found_before);
        SHARED(bool, is_single);
        Word prefix = 0;
#pragma unroll 1
        for (int shift = 56; shift >= 0; shift -= 8) {
            const volatile ps_gpu_pass &done =
                run_pass([&](int chunk) { add_to_histogram(chunk, prefix, shift, grade); });
            const uint32_t count = done.counts[threadIdx.x];
            const Grade own = {count ? threadIdx.x + 1 : 0, done.sums[threadIdx.x]};
            const Word before = ShortList{0, 256}.weight_before(own);
            if (own.rank && before < limit && before + own.weight >= limit) {
                found_byte = threadIdx.x;
                found_before = before;
                is_single = count == 1;
            }
            __syncthreads();
            prefix |= found_byte << shift;
            limit -= found_before;
            if (is_single)
                break;
        }
        return prefix;
    }
};

#endif
