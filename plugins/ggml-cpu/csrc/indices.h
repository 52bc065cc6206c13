/* Tensors of indices into the rows of another. */
#ifndef GGP_INDICES_H
#define GGP_INDICES_H

#include "rows.h"
#include "tensor.h"

static inline int64_t index_at(const ggp_tensor *indices, int64_t i1, int64_t i2, int64_t i3) {
    return read_integer(indices->type, row_at(indices, 0, i1, i2) + i3 * indices->strides[3]);
}

static inline ggp_status check_indices(const ggp_tensor *indices, int64_t limit) {
    for (int64_t i1 = 0; i1 < indices->shape[1]; i1++)
        for (int64_t i2 = 0; i2 < indices->shape[2]; i2++)
            for (int64_t i3 = 0; i3 < indices->shape[3]; i3++) {
                int64_t index = index_at(indices, i1, i2, i3);
                if (index < 0 || index >= limit) return GGP_BAD_INDEX;
            }
    return GGP_OK;
}

#endif
