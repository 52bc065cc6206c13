/* Attention for a few queries, where reading the cache is the cost. Keys and values are rows of
   F16 whose length is a multiple of LANES.

   The keys in use are cut into sections. A piece of work is one section of one group, and reads
   it once for all of the group's queries. A second phase merges the sections. The cuts follow
   from the number of keys alone, so results do not depend on the number of threads. */
#include "attention.h"
#include "dots.h"

enum { MOST_SECTIONS = 16, SECTION_MULTIPLE = 32, VALUE_VECTORS = 4 };

/* What one query found in one section. */
typedef struct {
    weights_summary weights;
    float sums[];
} finding;

static int64_t section_length(int64_t keys) {
    return round_up(ceil_div(max64(keys, 1), MOST_SECTIONS), SECTION_MULTIPLE);
}

static int64_t section_count(int64_t keys) {
    return ceil_div(keys, section_length(keys));
}

static int64_t finding_size(const attention *a) {
    return (int64_t)sizeof(finding) + a->value_size * (int64_t)sizeof(float);
}

static size_t findings_size(const ggp_args *args) {
    attention a = attention_of(args);
    return (size_t)(MOST_SECTIONS * a.n_groups * a.n_queries * finding_size(&a));
}

static finding *finding_at(const ggp_args *args, const attention *a, int64_t piece, int64_t query) {
    return (finding *)((char *)args->scratch + (piece * a->n_queries + query) * finding_size(a));
}

/* Thread scratch holds DOT_ROWS queries, their scores, and a row of the mask. */
static size_t rows_size(const ggp_args *args) {
    const int64_t *shape = args->inputs[1].shape;
    return (size_t)(DOT_ROWS * shape[3] + (DOT_ROWS + 1) * section_length(shape[2])) *
           sizeof(float);
}

/* Rows of keys or values, and those that will be read next, which are fetched meanwhile: the
   hardware does not see far enough through the other groups' rows. */
typedef struct {
    const char *first;
    int64_t stride, count;
    const char *next;
    int64_t next_stride, next_bytes;
} stream;

static inline void fetch_next(const stream *s, int64_t row) {
    uintptr_t address = (uintptr_t)s->next + (uintptr_t)(row * s->next_stride);
    for (int64_t byte = 0; byte < s->next_bytes; byte += CACHE_LINE)
        __builtin_prefetch((const void *)(address + (uintptr_t)byte), 0, 2);
}

ALWAYS_INLINE void score_keys(int rows, const float *const queries[], const stream *keys,
                              int64_t key_size, float *scores, int64_t stride) {
    for (int64_t key = 0; key < keys->count; key += DOT_COLUMNS) {
        const void *columns[DOT_COLUMNS];
        for (int c = 0; c < DOT_COLUMNS; c++) {
            columns[c] = keys->first + min64(key + c, keys->count - 1) * keys->stride;
            fetch_next(keys, key + c);
        }
        dot_tile(rows, queries, columns, true, key_size, scores + key, stride);
    }
}

/* Sums `vectors` vectors of each value, from element `column` on. */
ALWAYS_INLINE void sum_values(int rows, int vectors, const float *weights, int64_t stride,
                              const stream *values, int64_t column, finding *const found[]) {
    vf sums[DOT_ROWS][VALUE_VECTORS];
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++) sums[r][v] = (vf){0};
    for (int64_t key = 0; key < values->count; key++) {
        const f16 *value = (const f16 *)(values->first + key * values->stride) + column;
        uintptr_t next =
            (uintptr_t)values->next + (uintptr_t)(key * values->next_stride + 2 * column);
        __builtin_prefetch((const void *)next, 0, 2);
        for (int v = 0; v < vectors; v++) {
            vf x = vf_load_f16(value + v * LANES);
            for (int r = 0; r < rows; r++)
                sums[r][v] = vf_fma(vf_all(weights[r * stride + key]), x, sums[r][v]);
        }
    }
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++) vf_store(found[r]->sums + column + v * LANES, sums[r][v]);
}

static void adjust_scores(const attention *a, const query *q, range keys, float *scores,
                          float *buffer) {
    int64_t count = keys.end - keys.begin;
    if (a->softcap != 0)
        for (int64_t i = 0; i < count; i += LANES)
            vf_store_some(scores + i, capped(a, vf_load_some(scores + i, count - i)), count - i);
    if (!q->mask) return;
    const float *bias = load_floats(a->mask, q->mask, keys.begin, count, buffer);
    for (int64_t i = 0; i < count; i++) scores[i] += q->slope * bias[i];
}

static range section_keys(int64_t section, int64_t n_keys) {
    int64_t length = section_length(n_keys);
    return (range){min64(section * length, n_keys), min64((section + 1) * length, n_keys)};
}

static const char *row_of(const attention *a, const ggp_tensor *t, int64_t group, int64_t key) {
    return group_rows(a, t, group) + key * t->strides[2];
}

/* One piece, for `rows` queries from `first` on. */
ALWAYS_INLINE void attend(int rows, const ggp_args *args, const attention *a, int64_t piece,
                          int64_t first) {
    int64_t n_keys = key_count(a), stride = section_length(n_keys), group = piece % a->n_groups;
    range section = section_keys(piece / a->n_groups, n_keys), keys = {0, 0};
    float *buffer = args->thread_scratch, *scores = buffer + DOT_ROWS * a->key_size;
    query queries[DOT_ROWS];
    const float *scaled[DOT_ROWS];
    finding *found[DOT_ROWS];
    for (int r = 0; r < rows; r++, buffer += a->key_size) {
        queries[r] = query_at(a, group, first + r);
        found[r] = finding_at(args, a, piece, first + r);
        keys = hull(keys, visible_keys(a, queries[r].mask, section));
        const float *x = load_row(a->q, queries[r].row, buffer);
        for (int64_t i = 0; i < a->key_size; i++) buffer[i] = x[i] * a->scale;
        scaled[r] = buffer;
    }

    int64_t count = keys.end - keys.begin, key_stride = a->k->strides[2],
            value_stride = a->v->strides[2];
    const char *first_value = row_of(a, a->v, group, keys.begin);
    int64_t next_key = section_keys((piece + 1) / a->n_groups, n_keys).begin;
    stream key_rows = {row_of(a, a->k, group, keys.begin),
                       key_stride,
                       count,
                       first_value,
                       value_stride,
                       2 * a->value_size};
    stream value_rows = {first_value, value_stride,
                         count,       row_of(a, a->k, (piece + 1) % a->n_groups, next_key),
                         key_stride,  0};

    score_keys(rows, scaled, &key_rows, a->key_size, scores, stride);
    for (int r = 0; r < rows; r++) {
        adjust_scores(a, &queries[r], keys, scores + r * stride, scores + DOT_ROWS * stride);
        found[r]->weights = weigh_scores(scores + r * stride, count);
    }
    int64_t column = 0;
    for (; column + VALUE_VECTORS * LANES <= a->value_size; column += VALUE_VECTORS * LANES)
        sum_values(rows, VALUE_VECTORS, scores, stride, &value_rows, column, found);
    for (; column < a->value_size; column += LANES)
        sum_values(rows, 1, scores, stride, &value_rows, column, found);
}

/* Chunks are fixed before the number of keys is known, so each takes a share of the pieces. */
static int64_t piece_chunks(const ggp_args *args) {
    attention a = attention_of(args);
    int64_t most_sections = min64(ceil_div(a.k->shape[2], SECTION_MULTIPLE), MOST_SECTIONS);
    return min64(most_sections * a.n_groups, 4 * args->n_threads);
}

static ggp_status run_pieces(const ggp_args *args, int64_t chunk) {
    attention a = attention_of(args);
    int64_t pieces = section_count(key_count(&a)) * a.n_groups, chunks = piece_chunks(args);
    for (int64_t piece = chunk * pieces / chunks; piece < (chunk + 1) * pieces / chunks; piece++)
        for (int64_t first = 0, left; (left = a.n_queries - first) > 0;) {
            int rows = left == 1 ? 1 : left == 2 || left == 4 ? 2 : DOT_ROWS;
            if (rows == 1) attend(1, args, &a, piece, first);
            if (rows == 2) attend(2, args, &a, piece, first);
            if (rows == DOT_ROWS) attend(DOT_ROWS, args, &a, piece, first);
            first += rows;
        }
    return GGP_OK;
}

static void merge_query(const ggp_args *args, const attention *a, int64_t group, int64_t index) {
    int64_t sections = section_count(key_count(a));
    const finding *found[MOST_SECTIONS];
    float shares[MOST_SECTIONS], total = 0, *result = query_at(a, group, index).result;
    for (int64_t s = 0; s < sections; s++) {
        found[s] = finding_at(args, a, s * a->n_groups + group, index);
        shares[s] = found[s]->weights.largest;
    }
    weigh_scores(shares, sections);
    for (int64_t s = 0; s < sections; s++) total += shares[s] * found[s]->weights.sum;
    float factor = inverse_or_zero(total);
    for (int64_t i = 0; i < a->value_size; i += LANES) {
        vf sum = {0};
        for (int64_t s = 0; s < sections; s++)
            sum = vf_fma(vf_all(shares[s]), vf_load(found[s]->sums + i), sum);
        vf_store(result + i, sum * factor);
    }
}

static int64_t merge_chunks(const ggp_args *args) {
    return count_chunks(row_count(args->output), MOST_SECTIONS * args->output->shape[3]);
}

static ggp_status merge(const ggp_args *args, int64_t chunk) {
    attention a = attention_of(args);
    range rows = chunk_items(row_count(args->output), MOST_SECTIONS * a.value_size, chunk);
    for (int64_t row = rows.begin; row < rows.end; row++)
        merge_query(args, &a, row / a.n_queries, row % a.n_queries);
    return GGP_OK;
}

KERNEL(attention_split, .scratch_size = findings_size, .thread_scratch_size = rows_size,
       .phases = {{piece_chunks, run_pieces}, {merge_chunks, merge}});
