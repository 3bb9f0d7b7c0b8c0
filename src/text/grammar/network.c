/* Adding nodes, and turning a class of characters into nodes that read UTF-8. */
#include "text/grammar/network.h"

#include <stdlib.h>

uint32_t ps_network_add(ps_network *network, ps_node_kind kind, uint32_t argument, uint32_t next)
{
    network->is_too_large |= network->n_nodes == PS_GRAMMAR_MAX_NODES;
    network->lacks_memory |= !ps_array_reserve(&network->nodes, &network->nodes_capacity,
                                               network->n_nodes + 1, sizeof *network->nodes);
    if (network->is_too_large || network->lacks_memory)
        return 0;
    network->nodes[network->n_nodes] = (ps_node){.kind = kind, .next = next, .argument = argument};
    return network->n_nodes++;
}

uint32_t ps_network_add_bytes(ps_network *network, const ps_byte_set *bytes, uint32_t next)
{
    const uint32_t set = ps_intern(&network->byte_sets, bytes, sizeof *bytes);
    network->lacks_memory |= set == PS_NO_ID;
    return ps_network_add(network, PS_NODE_BYTE, set, next);
}

typedef struct {
    ps_network *network;
    const ps_code_range *ranges; /* in order, with gaps between them */
    size_t n_ranges;
    bool negated;
    uint32_t any[4]; /* nodes that read any n continuation bytes, or PS_NO_ID until needed */
} class_builder;

/* By how many bytes follow the first: that byte's fixed bits, and the code points. */
static const struct {
    int lead;
    ps_code_range codes;
} encodings[] = {
    {0, {0, 0x7F}}, {0xC0, {0x80, 0x7FF}}, {0xE0, {0x800, 0xFFFF}}, {0xF0, {0x10000, 0x10FFFF}}};

typedef enum { NONE, SOME, ALL } share;

static share share_within(ps_code_range block, ps_code_range range)
{
    if (block.high < range.low || block.low > range.high)
        return NONE;
    return block.low >= range.low && block.high <= range.high ? ALL : SOME;
}

/* How much of the block is in the class and has an encoding of that length. */
static share share_in_class(const class_builder *class, ps_code_range block, int n_continuations)
{
    size_t low = 0;
    for (size_t high = class->n_ranges; low < high;) {
        const size_t middle = (low + high) / 2;
        if (class->ranges[middle].high < block.low)
            low = middle + 1;
        else
            high = middle;
    }
    const share listed = low < class->n_ranges ? share_within(block, class->ranges[low]) : NONE;
    const share member = class->negated ? ALL - listed : listed;
    const share encoded = share_within(block, encodings[n_continuations].codes);
    const share not_surrogate = ALL - share_within(block, (ps_code_range){0xD800, 0xDFFF});
    return PS_MIN(member, PS_MIN(encoded, not_surrogate));
}

static uint32_t any_continuations(class_builder *class, int count)
{
    const ps_byte_set continuation = {{0, 0, UINT64_MAX, 0}};
    for (int i = 1; i <= count; i++)
        if (class->any[i] == PS_NO_ID)
            class->any[i] = ps_network_add_bytes(class->network, &continuation, class->any[i - 1]);
    return class->any[count];
}

/* A choice among bytes: `first_byte` + i leads to targets[i], unless that is PS_NO_ID. */
static uint32_t add_choice(ps_network *network, uint32_t *targets, int n_targets, int first_byte)
{
    uint32_t choice = PS_NO_ID;
    for (int i = 0; i < n_targets; i++) {
        const uint32_t target = targets[i];
        if (target == PS_NO_ID)
            continue;
        ps_byte_set bytes = {0};
        for (int j = i; j < n_targets; j++) {
            if (targets[j] == target) {
                ps_byte_set_add(&bytes, first_byte + j);
                targets[j] = PS_NO_ID;
            }
        }
        const uint32_t node = ps_network_add_bytes(network, &bytes, target);
        choice = choice == PS_NO_ID ? node : ps_network_add(network, PS_NODE_FORK, choice, node);
    }
    return choice;
}

/* Reads the last `n_left` of the continuation bytes of characters whose high bits are `prefix`. */
static uint32_t add_rest(class_builder *class, int32_t prefix, int n_left, int n_continuations)
{
    const ps_code_range block = {prefix << 6 * n_left, ((prefix + 1) << 6 * n_left) - 1};
    const share members = share_in_class(class, block, n_continuations);
    if (members == NONE || class->network->is_too_large)
        return PS_NO_ID;
    if (members == ALL || !n_left)
        return any_continuations(class, n_left);
    uint32_t targets[64];
    for (int i = 0; i < 64; i++)
        targets[i] = add_rest(class, prefix << 6 | i, n_left - 1, n_continuations);
    return add_choice(class->network, targets, 64, 0x80);
}

static int compare_ranges(const void *a, const void *b)
{
    return ((const ps_code_range *)a)->low - ((const ps_code_range *)b)->low;
}

uint32_t ps_network_add_class(ps_network *network, ps_code_range *ranges, size_t n_ranges,
                              bool negated, uint32_t next)
{
    if (n_ranges)
        qsort(ranges, n_ranges, sizeof *ranges, compare_ranges);
    size_t n_merged = 0;
    for (size_t i = 0; i < n_ranges; i++) {
        if (n_merged && ranges[i].low <= ranges[n_merged - 1].high + 1)
            ranges[n_merged - 1].high = PS_MAX(ranges[n_merged - 1].high, ranges[i].high);
        else
            ranges[n_merged++] = ranges[i];
    }

    class_builder class = {
        network, ranges, n_merged, negated, {next, PS_NO_ID, PS_NO_ID, PS_NO_ID}};
    uint32_t targets[0xF8];
    for (int byte = 0; byte < (int)PS_COUNT(targets); byte++) {
        const int n_more = (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0);
        targets[byte] = add_rest(&class, byte - encodings[n_more].lead, n_more, n_more);
    }
    return add_choice(network, targets, PS_COUNT(targets), 0);
}

size_t ps_network_bytes(const ps_network *network)
{
    return network->nodes_capacity * sizeof *network->nodes +
           network->rules_capacity * sizeof *network->rules + ps_interner_bytes(&network->names) +
           ps_interner_bytes(&network->byte_sets);
}

void ps_network_free(ps_network *network)
{
    free(network->nodes);
    free(network->rules);
    ps_interner_free(&network->names);
    ps_interner_free(&network->byte_sets);
}
