/* Only masks of F16 rows, as models have them, are searched. Others are applied key by key. */
#include "attention.h"

enum { MINUS_INFINITY = 0xfc00, STRETCH = 32 };

static bool is_searchable(const ggp_tensor *mask) {
    return mask->type == GGP_F16 && mask->strides[3] == sizeof(f16);
}

static bool is_stretch_of(const f16 *mask, f16 value) {
    uint64_t words[STRETCH / 4], difference = 0;
    memcpy(words, mask, sizeof words);
    for (int i = 0; i < STRETCH / 4; i++)
        difference |= words[i] ^ value * UINT64_C(0x1000100010001);
    return !difference;
}

static int64_t end_of_run(const f16 *mask, range keys, f16 value) {
    int64_t key = keys.begin;
    while (key + STRETCH <= keys.end && is_stretch_of(mask + key, value)) key += STRETCH;
    while (key < keys.end && mask[key] == value) key++;
    return key;
}

static int64_t start_of_last_run(const f16 *mask, range keys, f16 value) {
    int64_t key = keys.end;
    while (key - STRETCH >= keys.begin && is_stretch_of(mask + key - STRETCH, value))
        key -= STRETCH;
    while (key > keys.begin && mask[key - 1] == value) key--;
    return key;
}

view view_of(const attention *a, const query *queries, int64_t count, range keys) {
    if (!is_given(a->mask)) return (view){keys, keys};
    if (!is_searchable(a->mask)) return (view){keys, {0, 0}};
    view all = {{0, 0}, keys};
    for (int64_t i = 0; i < count; i++) {
        if (i && queries[i].mask == queries[i - 1].mask) continue;
        const f16 *mask = (const f16 *)queries[i].mask;
        range visible = {end_of_run(mask, keys, MINUS_INFINITY), keys.end};
        visible.end = start_of_last_run(mask, visible, MINUS_INFINITY);
        all.visible = hull(all.visible, visible);
        all.unbiased.begin = max64(all.unbiased.begin, visible.begin);
        all.unbiased.end = min64(all.unbiased.end, end_of_run(mask, visible, 0));
    }
    return all;
}
