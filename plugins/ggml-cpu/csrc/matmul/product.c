/* The product kernel. One phase prepares the activations and the next multiplies them. Each sum is
   made by one thread in one order, so the chunks never change a result. */
#include "floats.h"
#include "plan.h"
#include "rows.h"

typedef struct {
    vu expanded[EXPANDED_BYTES / sizeof(vu)];
    uint8_t packed[EXPANDED_BYTES];
    panel_sums sums[2][BLOCK_TOKENS];
} workspace;

static void load_token(const plan *p, int64_t row, float *restrict values) {
    const ggp_tensor *x = &p->args->inputs[X], *weight = optional(p->args, NORM_WEIGHT);
    decode_strided(x->type, nth_row(x, row), x->strides[3], values, p->k);
    if (!weight) return;
    float scale = rms_scale(values, p->k, ((const product_params *)p->args->params)->eps);
    const float *factors = weight->data;
    for (int64_t i = 0, k = p->k; i < k; i++) values[i] = values[i] * scale * factors[i];
}

static ggp_status prepare_tiles(const ggp_args *args, int64_t chunk) {
    plan p;
    make_plan(args, &p);
    float *values = args->thread_scratch;
    values[p.k] = 0; /* meets the padding of an odd row of 16-bit weights */
    range tiles = chunk_items(p.batches * p.tiles, p.tile_tokens * p.k, chunk);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++) {
        for (int64_t i = 0; i < p.tile_tokens; i++) {
            /* The last token stays in `values`, and fills up its tile. */
            int64_t token = tile % p.tiles * TILE_TOKENS + i;
            if (token < p.tokens) load_token(&p, tile / p.tiles * p.tokens + token, values);
            for (const matrix *m = p.matrices; m < p.matrices + p.n_matrices; m++) {
                uint32_t *target = (uint32_t *)args->scratch + m->prepared + tile * m->tile_words;
                if (m->prepares) m->format->prepare(values, m->k, target, i, p.tile_tokens);
            }
        }
    }
    return GGP_OK;
}

/* The columns that one call of a kernel takes. */
typedef struct {
    const uint8_t *weights;
    const uint32_t *x;
    int64_t k;
} slab;

/* Moves the panel on by a slab, which is packed here if the layout has not done so. */
ALWAYS_INLINE slab take_slab(panel *from, workspace *space) {
    const matrix *m = from->matrix;
    slab next = {from->data, from->x, min64(from->k_left, m->slab)};
    int64_t bytes = min64(from->bytes_left, m->slab_bytes);
    if (!from->packed) {
        pack_panel(m->format, from->data, m->stride, from->rows, bytes, space->packed);
        next.weights = space->packed;
    }
    from->data += from->packed ? bytes * PANEL_ROWS : bytes;
    from->x += m->slab_words;
    from->k_left -= next.k;
    from->bytes_left -= bytes;
    return next;
}

/* Where a token's results of a panel are, in its output or addend. */
ALWAYS_INLINE float *results_in(const ggp_tensor *t, const panel *of, int64_t token) {
    int64_t row = row_count(t) == 1 ? 0 : of->first_token + token;
    return (float *)t->data + row * t->shape[3] + of->first_row;
}

ALWAYS_INLINE panel_sums with_addend(const panel *of, int64_t token, panel_sums sums,
                                     int64_t rows) {
    if (!of->matrix->addend) return sums;
    panel_sums addend = {0};
    memcpy(&addend, results_in(of->matrix->addend, of, token), rows * sizeof(float));
    for (int v = 0; v < VECTORS; v++) sums.rows[v] += addend.rows[v];
    return sums;
}

ALWAYS_INLINE void store_rows(const panel *unit, int64_t token, const panel_sums *first,
                              const panel_sums *up, int64_t rows) {
    panel_sums sums = with_addend(unit, token, *first, rows);
    if (up) {
        panel_sums factors = with_addend(unit + 1, token, *up, rows);
        for (int v = 0; v < VECTORS; v++) sums.rows[v] = vf_silu(sums.rows[v]) * factors.rows[v];
    }
    memcpy(results_in(unit->matrix->output, unit, token), &sums, rows * sizeof(float));
}

/* Finishes one token of a unit. `up` is NULL unless the unit is gated. */
ALWAYS_INLINE void store(const panel *unit, int64_t token, const panel_sums *first,
                         const panel_sums *up) {
    if (unit->rows == PANEL_ROWS) /* a constant size makes the copies vector moves */
        store_rows(unit, token, first, up, PANEL_ROWS);
    else
        store_rows(unit, token, first, up, unit->rows);
}

/* Memory gives a core more when it is asked at several distant places than at one. So `count`
   panels take turns, and each turn prefetches a part of every panel's next slab. */
static void multiply_streams(panel *streams, int count, panel_sums *sums, workspace *space) {
    for (bool more = true; more;) {
        uintptr_t ahead[STREAMS * STREAMS];
        for (int i = 0; i < count; i++) {
            const panel *s = &streams[i];
            int64_t bytes = min64(s->bytes_left, s->matrix->slab_bytes) * PANEL_ROWS;
            int64_t distance = s->packed
                                   ? s->matrix->slab_bytes * PANEL_ROWS
                                   : s->matrix->stride * PANEL_ROWS +
                                         (s->matrix->row_bytes - s->bytes_left) * (PANEL_ROWS - 1);
            for (int part = 0; part < STREAMS; part++)
                ahead[part * count + i] = (uintptr_t)s->data + distance + part * bytes / STREAMS;
        }
        more = false;
        for (int i = 0; i < count; i++) {
            if (!streams[i].k_left) continue;
            slab next = take_slab(&streams[i], space);
            streams[i].matrix->format->gemv(next.weights, next.k, next.x, &sums[i],
                                            ahead + i * STREAMS);
            more |= streams[i].k_left > 0;
        }
    }
}

static void multiply_one_token(const plan *p, range units, workspace *space) {
    int64_t length = ceil_div(units.end - units.begin, STREAMS / p->unit_panels);
    for (int64_t first = units.begin; first < units.begin + length; first++) {
        panel streams[STREAMS];
        panel_sums sums[STREAMS] = {0};
        int count = 0;
        for (int64_t unit = first; unit < units.end; unit += length, count += p->unit_panels)
            find_panels(p, unit, streams + count);
        multiply_streams(streams, count, sums, space);
        for (int i = 0; i < count; i += p->unit_panels)
            store(&streams[i], 0, &sums[i], p->unit_panels == 2 ? &sums[i + 1] : NULL);
    }
}

static void multiply_block(const plan *p, int64_t index, workspace *space) {
    panel unit[2];
    find_panels(p, index, unit);
    const int64_t tokens = unit->tokens, tiles = ceil_div(tokens, TILE_TOKENS);
    for (int i = 0; i < p->unit_panels; i++) {
        const matrix *m = unit[i].matrix;
        for (bool starts = true; unit[i].k_left; starts = false) {
            slab next = take_slab(&unit[i], space);
            m->format->expand(next.weights, next.k, space->expanded);
            bool ends = !unit[i].k_left && i + 1 == p->unit_panels;
            int64_t step = ceil_div(m->slab_bytes * PANEL_ROWS, tiles);
            uintptr_t ahead = (uintptr_t)unit[i].data;
            for (int64_t t = 0; t < tokens;
                 t += TILE_TOKENS, next.x += m->tile_words, ahead += step) {
                int64_t end = min64(t + TILE_TOKENS, tokens);
                prefetch(ahead, step);
                for (int64_t token = t; ends && token < end; token++) {
                    prefetch((uintptr_t)results_in(unit->matrix->output, unit, token), 1);
                    if (m->addend) prefetch((uintptr_t)results_in(m->addend, unit, token), 1);
                }
                if (starts) memset(&space->sums[i][t], 0, TILE_TOKENS * sizeof(panel_sums));
                m->format->tile(space->expanded, next.k, next.x, &space->sums[i][t]);
                for (int64_t token = t; ends && token < end; token++)
                    store(unit, token, &space->sums[0][token], i ? &space->sums[1][token] : NULL);
            }
        }
    }
}

static ggp_status multiply_units(const ggp_args *args, int64_t chunk) {
    plan p;
    make_plan(args, &p);
    int64_t chunks = unit_chunks(&p);
    range units = {p.units * chunk / chunks, p.units * (chunk + 1) / chunks};
    if (p.tokens == 1)
        multiply_one_token(&p, units, args->thread_scratch);
    else
        for (int64_t i = units.begin; i < units.end; i++)
            multiply_block(&p, i, args->thread_scratch);
    return GGP_OK;
}

static int64_t prepare_chunks(const ggp_args *args) {
    plan p;
    make_plan(args, &p);
    return count_chunks(p.batches * p.tiles, p.tile_tokens * p.k);
}

static int64_t multiply_chunks(const ggp_args *args) {
    plan p;
    make_plan(args, &p);
    return unit_chunks(&p);
}

static size_t scratch_size(const ggp_args *args) {
    plan p;
    make_plan(args, &p);
    return (size_t)p.prepared_words * sizeof(uint32_t);
}

static size_t thread_scratch_size(const ggp_args *args) {
    return (size_t)max64(sizeof(workspace), (args->inputs[X].shape[3] + 1) * sizeof(float));
}

KERNEL(product, .scratch_size = scratch_size, .thread_scratch_size = thread_scratch_size,
       .phases = {{prepare_chunks, prepare_tiles}, {multiply_chunks, multiply_units}});
