/* Operators trust their indices, and a bad one could overwrite any memory on the card. */
#pragma once

#include "vendor.h"

/* Wait for `stream`, and fail unless all `count` indices on the device lie in [0, limit).
   If `lasts` is not NULL, write there, for each index, the last place in its row that has the same
   value: operators give repeated indices no order, and ggml lets the last one win. */
void ggp_check_indices(ggp_error *error, aclrtStream stream, const int64_t *indices, size_t count,
                       size_t row_length, int64_t limit, int64_t *lasts);
