/* Attention for a few queries, where reading the cache is the cost. Keys and values are rows of
   F16 whose length is a multiple of LANES.

   The keys in use are cut into sections. A thread goes through a section block by block, for all
   groups and their queries at once, and a second phase merges the sections. The cuts follow from
   the number of keys alone, so results do not depend on the number of threads. */
#include "attention.h"
#include "dots.h"

enum { MOST_SECTIONS = 64, SECTION_BYTES = 128 << 10, LONGEST_BLOCK = 64, VALUE_VECTORS = 4 };

/* What one query found in one section. */
typedef struct {
    float largest, total; /* of the scores and the weights */
    _Alignas(vf) float sums[];
} finding;

static int64_t all_queries(const attention *a) {
    return a->n_groups * a->n_queries;
}

/* Even, since two threads is the count that an odd one would suit worst. */
static int64_t section_count(const attention *a, int64_t keys) {
    int64_t bytes = keys * a->n_groups * (a->key_size + a->value_size) * (int64_t)sizeof(f16);
    return min64(round_up(ceil_div(bytes, SECTION_BYTES), 2), MOST_SECTIONS);
}

/* With few queries memory sets the pace, and the first block is waited for, so blocks are short. */
static int64_t block_length(const attention *a) {
    return a->n_queries <= DOT_ROWS + 1 ? max64(16, 2 * LANES) : LONGEST_BLOCK;
}

static int64_t finding_size(const attention *a) {
    return (int64_t)sizeof(finding) + a->value_size * (int64_t)sizeof(float);
}

static size_t findings_size(const ggp_args *args) {
    attention a = attention_of(args);
    return (size_t)(section_count(&a, a.k->shape[2]) * all_queries(&a) * finding_size(&a));
}

static finding *finding_at(const attention *a, void *findings, int64_t index) {
    return (finding *)((char *)findings + index * finding_size(a));
}

/* Thread scratch holds every query's scaled elements, and then every `query`. */
static size_t queries_size(const ggp_args *args) {
    attention a = attention_of(args);
    return (size_t)all_queries(&a) * ((size_t)a.key_size * sizeof(float) + sizeof(query));
}

/* A model's cache has all groups' rows of one key side by side. Going through it group by group
   reads memory at a third of its speed. So while one block is used, the next is fetched in the
   order of its addresses, from the keys and the values in turn. */
typedef struct {
    uintptr_t next, other; /* integers, as they may point past the cache */
    int64_t step;
} lookahead;

static inline void fetch_line(lookahead *ahead) {
    __builtin_prefetch((const void *)ahead->next, 0, 2);
    *ahead = (lookahead){ahead->other, ahead->next + (uintptr_t)ahead->step, ahead->step};
}

static lookahead lookahead_from(const attention *a, int64_t key, int64_t step) {
    return (lookahead){(uintptr_t)row_at(a->k, 0, 0, key), (uintptr_t)row_at(a->v, 0, 0, key),
                       step};
}

/* One group's part of a block, and up to DOT_ROWS of its queries. */
typedef struct {
    range keys;
    const char *first_key, *first_value;
    const query *queries;
    const float *elements[DOT_ROWS];
    finding *found[DOT_ROWS];
    float keep[DOT_ROWS]; /* what earlier weights shrink by, as the maximum has grown */
    _Alignas(vf) float scores[DOT_ROWS][LONGEST_BLOCK];
} pass;

ALWAYS_INLINE void score_keys(int rows, const attention *a, pass *p, lookahead *ahead) {
    int64_t count = p->keys.end - p->keys.begin, stride = a->k->strides[2], size = a->key_size;
    for (int64_t key = 0; key < count; key += DOT_COLUMNS) {
        const void *columns[DOT_COLUMNS];
        for (int c = 0; c < DOT_COLUMNS; c++)
            columns[c] = p->first_key + min64(key + c, count - 1) * stride;
        for (int64_t i = 0; i < size; i += CACHE_LINE / sizeof(f16))
            for (int c = 0; c < DOT_COLUMNS; c++) fetch_line(ahead);
        dot_tile(rows, p->elements, columns, true, size, &p->scores[0][key], LONGEST_BLOCK);
    }
}

static void weigh(const attention *a, pass *p, int row, bool biased) {
    int64_t count = p->keys.end - p->keys.begin;
    float *scores = p->scores[row], buffer[LONGEST_BLOCK];
    for (int64_t i = 0; a->softcap != 0 && i < count; i += LANES)
        vf_store_some(scores + i, capped(a, vf_load_some(scores + i, count - i)), count - i);
    if (biased) {
        query q = p->queries[row];
        const float *bias = load_floats(a->mask, q.mask, p->keys.begin, count, buffer);
        for (int64_t i = 0; i < count; i++) scores[i] += q.slope * bias[i];
    }
    finding *found = p->found[row];
    float before = found->largest, added = weigh_scores(scores, count, &found->largest);
    p->keep[row] = vf_weight(vf_all(before), vf_all(found->largest))[0];
    found->total = found->total * p->keep[row] + added;
}

/* Adds up `vectors` vectors of each value, from element `column` on. */
ALWAYS_INLINE void sum_values(int rows, int vectors, const attention *a, const pass *p,
                              int64_t column, lookahead *ahead) {
    vf sums[DOT_ROWS][VALUE_VECTORS];
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++)
            sums[r][v] = vf_load(p->found[r]->sums + column + v * LANES) * p->keep[r];
    bool starts_line = column * sizeof(f16) % CACHE_LINE == 0;
    for (int64_t key = 0; key < p->keys.end - p->keys.begin; key++) {
        const f16 *value = (const f16 *)(p->first_value + key * a->v->strides[2]) + column;
        for (int i = 0; starts_line && i < vectors * LANES; i += CACHE_LINE / sizeof(f16))
            fetch_line(ahead);
        for (int v = 0; v < vectors; v++) {
            vf x = vf_load_f16(value + v * LANES);
            for (int r = 0; r < rows; r++)
                sums[r][v] = vf_fma(vf_all(p->scores[r][key]), x, sums[r][v]);
        }
    }
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++)
            vf_store(p->found[r]->sums + column + v * LANES, sums[r][v]);
}

ALWAYS_INLINE lookahead attend(int rows, const attention *a, pass *p, bool biased,
                               lookahead ahead) {
    score_keys(rows, a, p, &ahead);
    for (int r = 0; r < rows; r++) weigh(a, p, r, biased);
    int64_t column = 0;
    for (; column + VALUE_VECTORS * LANES <= a->value_size; column += VALUE_VECTORS * LANES)
        sum_values(rows, VALUE_VECTORS, a, p, column, &ahead);
    for (; column < a->value_size; column += LANES) sum_values(rows, 1, a, p, column, &ahead);
    return ahead;
}

static void attend_block(const attention *a, const query *queries, const float *elements,
                         range keys, bool biased, void *findings) {
    int64_t passes = ceil_div(a->n_queries, DOT_ROWS);
    lookahead ahead = lookahead_from(a, keys.end, ceil_div(CACHE_LINE, passes));
    pass p;
    p.keys = keys;
    for (int64_t group = 0, index = 0; group < a->n_groups; group++) {
        p.first_key = group_rows(a, a->k, group) + keys.begin * a->k->strides[2];
        p.first_value = group_rows(a, a->v, group) + keys.begin * a->v->strides[2];
        for (int64_t left = a->n_queries, rows; left; left -= rows) {
            rows = left == DOT_ROWS + 1 ? 2 : min64(left, DOT_ROWS);
            p.queries = queries + index;
            for (int r = 0; r < rows; r++, index++) {
                p.elements[r] = elements + index * a->key_size;
                p.found[r] = finding_at(a, findings, index);
            }
            if (rows == 1) ahead = attend(1, a, &p, biased, ahead);
            if (rows == 2) ahead = attend(2, a, &p, biased, ahead);
            if (rows == DOT_ROWS) ahead = attend(DOT_ROWS, a, &p, biased, ahead);
        }
    }
}

static void attend_section(const attention *a, const query *queries, const float *elements,
                           range section, void *findings) {
    memset(findings, 0, (size_t)(all_queries(a) * finding_size(a)));
    for (int64_t i = 0; i < all_queries(a); i++) finding_at(a, findings, i)->largest = -FLT_MAX;
    view seen = view_of(a, queries, all_queries(a), section);
    for (int64_t key = seen.visible.begin; key < seen.visible.end; key += block_length(a)) {
        range block = {key, min64(key + block_length(a), seen.visible.end)};
        bool biased = block.begin < seen.unbiased.begin || block.end > seen.unbiased.end;
        attend_block(a, queries, elements, block, biased, findings);
    }
}

/* Chunks are fixed before the number of keys is known, so each takes a share of the sections. */
static int64_t section_chunks(const ggp_args *args) {
    attention a = attention_of(args);
    return min64(section_count(&a, a.k->shape[2]), 2 * args->n_threads);
}

static ggp_status run_sections(const ggp_args *args, int64_t chunk) {
    attention a = attention_of(args);
    int64_t keys = key_count(&a), sections = section_count(&a, keys), chunks = section_chunks(args);
    range own = {ceil_div(chunk * sections, chunks), ceil_div((chunk + 1) * sections, chunks)};
    if (own.begin == own.end) return GGP_OK;
    int64_t length = round_up(ceil_div(keys, sections), LANES);

    lookahead ahead = lookahead_from(&a, min64(own.begin * length, keys), CACHE_LINE);
    int64_t elements_in_block =
        min64(length, block_length(&a)) * a.n_groups * (a.key_size + a.value_size);
    for (int64_t i = 0; i < elements_in_block; i += CACHE_LINE / sizeof(f16)) fetch_line(&ahead);

    float *elements = args->thread_scratch;
    query *queries = (query *)(elements + all_queries(&a) * a.key_size);
    for (int64_t group = 0, index = 0; group < a.n_groups; group++)
        for (int64_t member = 0; member < a.n_queries; member++, index++) {
            queries[index] = query_at(&a, group, member);
            float *scaled = elements + index * a.key_size;
            const float *x = load_row(a.q, queries[index].row, scaled);
            for (int64_t i = 0; i < a.key_size; i += LANES)
                vf_store(scaled + i, vf_load(x + i) * a.scale);
        }
    for (int64_t s = own.begin; s < own.end; s++) {
        range section = {min64(s * length, keys), min64((s + 1) * length, keys)};
        attend_section(&a, queries, elements, section,
                       finding_at(&a, args->scratch, s * all_queries(&a)));
    }
    return GGP_OK;
}

static void merge_query(const attention *a, void *findings, int64_t sections, int64_t index) {
    const finding *found[MOST_SECTIONS];
    float shares[MOST_SECTIONS], largest = -FLT_MAX, total = 0;
    for (int64_t s = 0; s < sections; s++) {
        found[s] = finding_at(a, findings, s * all_queries(a) + index);
        shares[s] = found[s]->largest;
    }
    weigh_scores(shares, sections, &largest);
    for (int64_t s = 0; s < sections; s++) total += shares[s] * found[s]->total;
    float factor = inverse_or_zero(total);
    float *result = query_at(a, index / a->n_queries, index % a->n_queries).result;
    for (int64_t i = 0; i < a->value_size; i += LANES) {
        vf sum = {0};
        for (int64_t s = 0; s < sections; s++)
            sum = vf_fma(vf_all(shares[s]), vf_load(found[s]->sums + i), sum);
        vf_store(result + i, sum * factor);
    }
}

enum { TYPICAL_SECTIONS = 16 };

static int64_t merge_chunks(const ggp_args *args) {
    return count_chunks(row_count(args->output), TYPICAL_SECTIONS * args->output->shape[3]);
}

static ggp_status merge(const ggp_args *args, int64_t chunk) {
    attention a = attention_of(args);
    int64_t sections = section_count(&a, key_count(&a));
    range own = chunk_items(all_queries(&a), TYPICAL_SECTIONS * a.value_size, chunk);
    for (int64_t i = own.begin; i < own.end; i++) merge_query(&a, args->scratch, sections, i);
    return GGP_OK;
}

KERNEL(attention_split, .scratch_size = findings_size, .thread_scratch_size = queries_size,
       .phases = {{section_chunks, run_sections}, {merge_chunks, merge}});
