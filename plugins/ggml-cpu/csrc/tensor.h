/* Finding rows in a ggp_tensor, and sharing them out among chunks. */
#ifndef GGP_TENSOR_H
#define GGP_TENSOR_H

#include <stdbool.h>

#include "ggp_kernel.h"

/* Exports `ggp_<name>`. The other arguments initialize its fields. */
#define KERNEL(name, ...)                                                                          \
    GGP_EXPORT const ggp_kernel ggp_##name = {.abi = GGP_KERNEL_ABI, __VA_ARGS__}

static inline int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static inline int64_t round_up(int64_t a, int64_t multiple) {
    return ceil_div(a, multiple) * multiple;
}

static inline bool is_given(const ggp_tensor *t) {
    return t->type != GGP_ABSENT;
}

static inline int64_t row_count(const ggp_tensor *t) {
    return t->shape[0] * t->shape[1] * t->shape[2];
}

static inline char *row_at(const ggp_tensor *t, int64_t i0, int64_t i1, int64_t i2) {
    return (char *)t->data + i0 * t->strides[0] + i1 * t->strides[1] + i2 * t->strides[2];
}

/* A row's place on the first three axes. */
typedef struct {
    int64_t i0, i1, i2;
} row_index;

static inline row_index index_of_row(const ggp_tensor *t, int64_t row) {
    if (row < t->shape[2]) return (row_index){0, 0, row};
    int64_t matrix = row / t->shape[2];
    return (row_index){matrix / t->shape[1], matrix % t->shape[1], row % t->shape[2]};
}

static inline char *nth_row(const ggp_tensor *t, int64_t row) {
    row_index at = index_of_row(t, row);
    return row_at(t, at.i0, at.i1, at.i2);
}

static inline int64_t tiled(int64_t index, int64_t length) {
    return index < length ? index : length == 1 ? 0 : index % length; /* dividing is slow */
}

/* The row at `at` of `t` repeated along every axis. */
static inline char *tiled_row(const ggp_tensor *t, row_index at) {
    return row_at(t, tiled(at.i0, t->shape[0]), tiled(at.i1, t->shape[1]),
                  tiled(at.i2, t->shape[2]));
}

/* Elements that make a chunk worth handing to another thread: a few microseconds of simple work.
   Chunks do not follow the thread count, so neither do results. */
enum { CHUNK_ELEMENTS = 16384 };

typedef struct {
    int64_t begin, end;
} range;

static inline int64_t items_per_chunk(int64_t item_elements) {
    return ceil_div(CHUNK_ELEMENTS, max64(item_elements, 1));
}

static inline int64_t count_chunks(int64_t items, int64_t item_elements) {
    return ceil_div(items, items_per_chunk(item_elements));
}

static inline range chunk_items(int64_t items, int64_t item_elements, int64_t chunk) {
    int64_t step = items_per_chunk(item_elements);
    return (range){chunk * step, min64(items, (chunk + 1) * step)};
}

static inline int64_t one_chunk(const ggp_args *args) {
    (void)args;
    return 1;
}

/* Chunks of whole rows of the first input. */
static inline int64_t row_chunks(const ggp_args *args) {
    return count_chunks(row_count(args->inputs), args->inputs->shape[3]);
}

static inline range chunk_rows(const ggp_args *args, int64_t chunk) {
    return chunk_items(row_count(args->inputs), args->inputs->shape[3], chunk);
}

#endif
