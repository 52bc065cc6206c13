/* A tile of dot products that stays in registers. */
#ifndef GGP_DOTS_H
#define GGP_DOTS_H

#include <stdbool.h>

#include "simd.h"

enum { DOT_ROWS = 3, DOT_COLUMNS = 4 };

/* out[r * out_stride + c] = a[r] . b[c], for r below `rows`. `count` is a multiple of LANES.
   `rows`, at most DOT_ROWS, and `b_is_f16` are constants. */
ALWAYS_INLINE void dot_tile(int rows, const float *const a[], const void *const b[DOT_COLUMNS],
                            bool b_is_f16, int64_t count, float *out, int64_t out_stride) {
    vf sums[DOT_ROWS][DOT_COLUMNS];
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < DOT_COLUMNS; c++) sums[r][c] = (vf){0};
    for (int64_t i = 0; i < count; i += LANES)
        for (int c = 0; c < DOT_COLUMNS; c++) {
            vf x = b_is_f16 ? vf_load_f16((const f16 *)b[c] + i) : vf_load((const float *)b[c] + i);
            for (int r = 0; r < rows; r++) sums[r][c] = vf_fma(vf_load(a[r] + i), x, sums[r][c]);
        }
    for (int r = 0; r < rows; r++) vf_store_sums(out + r * out_stride, sums[r]);
}

#endif
