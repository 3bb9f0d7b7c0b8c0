/* Dicts that keep their order, with a hash index once they outgrow a linear search. */
#include "text/jinja/value.h"

enum { LINEAR_MAX_ENTRIES = 8 };

static uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 32;
}

/* Equal keys, such as 1, 1.0 and true, get equal hashes. */
static uint64_t hash_of(jinja_context *c, jinja_value key)
{
    uint64_t hash = 0;
    if (key.type == J_STRING) {
        spend(c, key.size / 2);
        for (size_t i = 0; i < key.size; i++)
            hash = mix(hash, (unsigned char)key.text[i]);
    } else if (is_number(key)) {
        const double real = ps_jinja_need_float(c, key) + 0.0; /* -0 becomes 0 */
        memcpy(&hash, &real, sizeof hash);
        hash = mix(mix(0, hash), 0);
    } else if (key.type == J_TUPLE) {
        descend(c);
        for (size_t i = 0; i < key.size; i++)
            hash = mix(hash + 1, hash_of(c, key.items[i]));
        spend(c, key.size);
        ascend(c);
    } else if (!can_be_key(key)) {
        ps_jinja_fail(c, "a %s can't be a key", ps_jinja_type_name(key.type));
    }
    return hash;
}

/* The slot that holds the key, or the empty one where it belongs. */
static uint32_t *slot_of(jinja_context *c, const jinja_dict *dict, jinja_value key)
{
    for (uint64_t hash = hash_of(c, key);; hash++) {
        uint32_t *slot = &dict->slots[hash & (2 * dict->capacity - 1)];
        if (!*slot || ps_jinja_equal(c, dict->entries[*slot - 1].key, key))
            return slot;
    }
}

jinja_value ps_jinja_dict(jinja_context *c, jinja_type type)
{
    return (jinja_value){.type = type, .dict = ps_jinja_alloc(c, 1, sizeof(jinja_dict))};
}

/* The key's entry, counted from 1, or 0 when it is absent. */
static size_t entry_number(jinja_context *c, const jinja_dict *dict, jinja_value key)
{
    if (dict->slots)
        return *slot_of(c, dict, key);
    if (key.type != J_STRING)
        hash_of(c, key); /* refuses what can't be a key */
    for (size_t i = 0; i < dict->size; i++) {
        const jinja_value *other = &dict->entries[i].key;
        if ((key.type != J_STRING || key.size == other->size) && ps_jinja_equal(c, *other, key))
            return i + 1;
    }
    return 0;
}

jinja_value *ps_jinja_find(jinja_context *c, const jinja_dict *dict, jinja_value key)
{
    const size_t number = entry_number(c, dict, key);
    return number ? &dict->entries[number - 1].value : NULL;
}

static void grow(jinja_context *c, jinja_dict *dict)
{
    dict->capacity = PS_MAX(2 * dict->capacity, 2);
    jinja_entry *entries = ps_jinja_alloc(c, dict->capacity, sizeof *entries);
    if (dict->size)
        memcpy(entries, dict->entries, dict->size * sizeof *entries);
    dict->entries = entries;
    if (dict->capacity <= LINEAR_MAX_ENTRIES)
        return;
    dict->slots = ps_jinja_alloc(c, 2 * dict->capacity, sizeof *dict->slots);
    for (size_t i = 0; i < dict->size; i++)
        *slot_of(c, dict, entries[i].key) = i + 1;
}

void ps_jinja_set(jinja_context *c, jinja_dict *dict, jinja_value key, jinja_value value)
{
    const size_t number = entry_number(c, dict, key);
    if (number) {
        dict->entries[number - 1].value = value;
        return;
    }
    if (dict->size == dict->capacity)
        grow(c, dict);
    dict->entries[dict->size++] = (jinja_entry){key, value};
    if (dict->slots)
        *slot_of(c, dict, key) = dict->size;
}

jinja_value ps_jinja_view(jinja_context *c, const jinja_dict *dict, jinja_type type)
{
    jinja_list items = {0};
    for (size_t i = 0; i < dict->size; i++) {
        const jinja_entry *entry = &dict->entries[i];
        if (type == J_ITEMS)
            ps_jinja_push(c, &items, ps_jinja_pair(c, entry->key, entry->value));
        else
            ps_jinja_push(c, &items, type == J_KEYS ? entry->key : entry->value);
    }
    return j_sequence(type, items);
}
