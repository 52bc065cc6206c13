/* Attention for many queries, and for any types and head sizes.

   The lanes of a vector are different queries. So keys and values are used as they lie, one
   broadcast element at a time, both products are the same loop, and softmax never looks across
   lanes. A chunk decodes each block of keys and values once for all of its tiles of queries. */
#include "attention.h"

/* HEIGHT * VECTORS sums stay in registers, of which NEON has more. */
#ifdef GGP_NEON
enum { VECTORS = 4 };
#else
enum { VECTORS = 3 };
#endif
enum { HEIGHT = 4, TILE = VECTORS * LANES, TILES_PER_CHUNK = 8, KEYS_PER_BLOCK = 64 };

/* One number for each query of a tile. */
typedef union {
    vf vectors[VECTORS];
    float lanes[TILE];
} tile_row;

typedef struct {
    tile_row largest, total; /* of the scores and the weights so far */
    tile_row *elements;      /* the scaled queries */
    tile_row *sums;          /* the weighted values */
    range visible;           /* the keys that any query sees */
    range unbiased;          /* keys to which no query's mask adds anything */
    int64_t n_queries;
    query queries[TILE];
} tile;

/* A chunk's thread scratch. The tiles' rows follow, and then the decoded keys and values. */
typedef struct {
    tile tiles[TILES_PER_CHUNK];
    tile_row scores[KEYS_PER_BLOCK];
    tile_row rows[];
} workspace;

static int64_t value_rows(const attention *a) {
    return round_up(a->value_size, HEIGHT);
}

static size_t workspace_size(const ggp_args *args) {
    attention a = attention_of(args);
    size_t rows = (size_t)(a.key_size + value_rows(&a));
    return sizeof(workspace) +
           rows * (TILES_PER_CHUNK * sizeof(tile_row) + KEYS_PER_BLOCK * sizeof(float));
}

/* out[h] = out[h] * keep + sum over i of a[h * h_step + i * i_step] * b[i], for h below HEIGHT.
   Without `keep`, out's old value is not used. */
ALWAYS_INLINE void multiply(const float *a, int64_t h_step, int64_t i_step, const tile_row *b,
                            int64_t count, const tile_row *keep, tile_row *out) {
    vf sums[HEIGHT][VECTORS];
    for (int h = 0; h < HEIGHT; h++)
        for (int v = 0; v < VECTORS; v++)
            sums[h][v] = keep ? out[h].vectors[v] * keep->vectors[v] : (vf){0};
#pragma GCC unroll 2
    for (int64_t i = 0; i < count; i++, a += i_step)
        for (int h = 0; h < HEIGHT; h++)
            for (int v = 0; v < VECTORS; v++)
                sums[h][v] = vf_fma(vf_all(a[h * h_step]), b[i].vectors[v], sums[h][v]);
    for (int h = 0; h < HEIGHT; h++)
        for (int v = 0; v < VECTORS; v++) out[h].vectors[v] = sums[h][v];
}

static void open_tile(const attention *a, int64_t group, int64_t first, tile_row *rows,
                      float *buffer, tile *t) {
    range all = {0, key_count(a)};
    *t = (tile){.elements = rows,
                .sums = rows + a->key_size,
                .unbiased = all,
                .n_queries = min64(TILE, a->n_queries - first)};
    memset(rows, 0, (size_t)(a->key_size + value_rows(a)) * sizeof(tile_row));
    for (int v = 0; v < VECTORS; v++) t->largest.vectors[v] = vf_all(-FLT_MAX);
    for (int64_t lane = 0; lane < t->n_queries; lane++) {
        query q = t->queries[lane] = query_at(a, group, first + lane);
        const float *x = load_row(a->q, q.row, buffer);
        for (int64_t i = 0; i < a->key_size; i++) rows[i].lanes[lane] = x[i] * a->scale;
        if (lane && q.mask == t->queries[lane - 1].mask) continue;
        range visible = visible_keys(a, q.mask, all), unbiased = unbiased_keys(a, q.mask, visible);
        t->visible = hull(t->visible, visible);
        t->unbiased.begin = max64(t->unbiased.begin, unbiased.begin);
        t->unbiased.end = min64(t->unbiased.end, unbiased.end);
    }
}

static void add_mask(const attention *a, const tile *t, int64_t first, int64_t count,
                     tile_row *scores) {
    float buffer[KEYS_PER_BLOCK];
    const float *bias = buffer;
    for (int64_t lane = 0; lane < t->n_queries; lane++) {
        const query *q = &t->queries[lane];
        if (!lane || q->mask != q[-1].mask)
            bias = load_floats(a->mask, q->mask, first, count, buffer);
        for (int64_t i = 0; i < count; i++) scores[i].lanes[lane] += q->slope * bias[i];
    }
}

static void adjust_scores(const attention *a, const tile *t, range keys, tile_row *scores) {
    for (int64_t i = 0; a->softcap != 0 && i < keys.end - keys.begin; i++)
        for (int v = 0; v < VECTORS; v++) scores[i].vectors[v] = capped(a, scores[i].vectors[v]);
    int64_t first =
        keys.begin < t->unbiased.begin ? keys.begin : max64(keys.begin, t->unbiased.end);
    if (first < keys.end) add_mask(a, t, first, keys.end - first, scores + (first - keys.begin));
}

/* Turns scores into weights. Returns what earlier weights shrink by, as the maximum has grown. */
static tile_row weigh(tile *t, tile_row *scores, int64_t count) {
    tile_row largest = t->largest, keep, total;
    for (int64_t i = 0; i < count; i++)
        for (int v = 0; v < VECTORS; v++)
            largest.vectors[v] = vf_max(largest.vectors[v], scores[i].vectors[v]);
    for (int v = 0; v < VECTORS; v++) {
        keep.vectors[v] = vf_weight(t->largest.vectors[v], largest.vectors[v]);
        total.vectors[v] = t->total.vectors[v] * keep.vectors[v];
    }
    for (int64_t i = 0; i < count; i++)
        for (int v = 0; v < VECTORS; v++) {
            scores[i].vectors[v] = vf_weight(scores[i].vectors[v], largest.vectors[v]);
            total.vectors[v] += scores[i].vectors[v];
        }
    t->largest = largest;
    t->total = total;
    return keep;
}

/* `keys` and `values` are the decoded rows of `block`. */
static void attend(const attention *a, tile *t, range block, const float *keys, const float *values,
                   tile_row *scores) {
    if (block.end <= t->visible.begin || t->visible.end <= block.begin) return;
    block.end = min64(block.end, t->visible.end);
    int64_t count = block.end - block.begin, key_size = a->key_size, width = value_rows(a);
    for (int64_t key = 0; key < count; key += HEIGHT)
        multiply(keys + key * key_size, key_size, 1, t->elements, key_size, NULL, scores + key);
    adjust_scores(a, t, block, scores);
    tile_row keep = weigh(t, scores, count);
    for (int64_t i = 0; i < width; i += HEIGHT)
        multiply(values + i, 1, width, scores, count, &keep, t->sums + i);
}

static void close_tile(const attention *a, const tile *t) {
    for (int64_t lane = 0; lane < t->n_queries; lane++) {
        float factor = inverse_or_zero(t->total.lanes[lane]), *result = t->queries[lane].result;
        for (int64_t i = 0; i < a->value_size; i++) result[i] = t->sums[i].lanes[lane] * factor;
    }
}

static void decode_block(const ggp_tensor *t, const char *rows, range block, int64_t width,
                         float *target) {
    for (int64_t key = block.begin; key < block.end; key++, target += width)
        decode_strided(t->type, rows + key * t->strides[2], t->strides[3], target, t->shape[3]);
}

/* Fewer where threads would go without. A tile's result does not depend on its company. */
static int64_t tiles_per_chunk(const ggp_args *args, const attention *a) {
    int64_t tiles = a->n_groups * ceil_div(a->n_queries, TILE);
    return min64(ceil_div(tiles, 4 * args->n_threads), TILES_PER_CHUNK);
}

static int64_t tiled_chunks(const ggp_args *args) {
    attention a = attention_of(args);
    return a.n_groups * ceil_div(a.n_queries, tiles_per_chunk(args, &a) * TILE);
}

static ggp_status run_tiles(const ggp_args *args, int64_t chunk) {
    attention a = attention_of(args);
    int64_t queries = tiles_per_chunk(args, &a) * TILE, chunks = ceil_div(a.n_queries, queries);
    /* Late tokens see the most keys. They go first, which leaves short chunks for the end. */
    int64_t group = chunk / chunks, first = (chunks - 1 - chunk % chunks) * queries;
    int64_t n_tiles = ceil_div(min64(queries, a.n_queries - first), TILE);
    int64_t tile_rows = a.key_size + value_rows(&a);

    workspace *w = args->thread_scratch;
    float *keys = w->rows[TILES_PER_CHUNK * tile_rows].lanes;
    float *values = keys + KEYS_PER_BLOCK * a.key_size;
    /* Padding is multiplied too, and stale bytes could be slow subnormals. */
    memset(keys, 0, (size_t)(KEYS_PER_BLOCK * tile_rows) * sizeof(float));
    range visible = {0, 0};
    for (int64_t i = 0; i < n_tiles; i++) {
        open_tile(&a, group, first + i * TILE, w->rows + i * tile_rows, keys, &w->tiles[i]);
        visible = hull(visible, w->tiles[i].visible);
    }
    for (int64_t key = visible.begin / KEYS_PER_BLOCK * KEYS_PER_BLOCK; key < visible.end;
         key += KEYS_PER_BLOCK) {
        range block = {key, min64(key + KEYS_PER_BLOCK, visible.end)};
        decode_block(a.k, group_rows(&a, a.k, group), block, a.key_size, keys);
        decode_block(a.v, group_rows(&a, a.v, group), block, value_rows(&a), values);
        for (int64_t i = 0; i < n_tiles; i++)
            attend(&a, &w->tiles[i], block, keys, values, w->scores);
    }
    for (int64_t i = 0; i < n_tiles; i++) close_tile(&a, &w->tiles[i]);
    return GGP_OK;
}
KERNEL(attention_tiled, .thread_scratch_size = workspace_size,
       .phases = {{tiled_chunks, run_tiles}});
