/* F16 matrices on SME2, whose kernel rounds both operands to BF16. */
#include "sets.h"

#include <kai/ukernels/matmul/pack/kai_lhs_pack_bf16p2vlx2_f32_sme.h>
#include <kai/ukernels/matmul/pack/kai_rhs_pack_kxn_bf16p2vlx2b_f32_x32_sme.h>
#include <math.h>

static size_t x_group_size(tile t, size_t k) {
    return kai_get_lhs_packed_size_lhs_pack_bf16p2vlx2_f32_sme(t.mr, k, t.mr, t.kr, t.sr);
}

static size_t w_group_size(tile t, size_t k) {
    return kai_get_rhs_packed_size_rhs_pack_kxn_bf16p2vlx2b_f32_x32_sme(t.nr, k);
}

static void pack_x(tile t, size_t k, const float *x, void *packed) {
    kai_run_lhs_pack_bf16p2vlx2_f32_sme(t.mr, k, t.mr, t.kr, t.sr, 0, x, k * sizeof *x, packed);
}

/* `w` is float[k + 1][n]: the transposed weights, then a bias. */
static void pack_w(tile t, size_t n, size_t k, const void *w, void *packed) {
    const float *bias = (const float *)w + k * n;
    kai_run_rhs_pack_kxn_bf16p2vlx2b_f32_x32_sme(1, n, k, t.nr, t.kr, t.sr, n * sizeof(float), w,
                                                 bias, NULL, packed, 0, NULL);
}

static void multiply(const matmul *kernel, size_t m, size_t n, size_t k, const void *x,
                     const void *w, float *y, size_t y_stride) {
    kernel->run.f16(m, n, k, x, w, y, y_stride, sizeof *y, -INFINITY, INFINITY);
}

const packing f16_sme_packing = {
    .x_group_size = x_group_size,
    .w_group_size = w_group_size,
    .pack_x = pack_x,
    .pack_w = pack_w,
    .multiply = multiply,
};
