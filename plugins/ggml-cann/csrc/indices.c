#include "indices.h"

#include <inttypes.h>
#include <stdlib.h>

static bool all_in_range(ggp_error *error, const int64_t *indices, size_t count, int64_t limit) {
    for (size_t i = 0; i < count; i++)
        if (indices[i] < 0 || indices[i] >= limit)
            return ggp_fail(error, GGP_BAD_INDEX, "index %" PRId64 " is outside 0 to %" PRId64,
                            indices[i], limit - 1);
    return true;
}

static bool replace_by_last_places(ggp_error *error, int64_t *indices, size_t count,
                                   size_t row_length, int64_t limit) {
    int64_t *last_place = ggp_calloc(error, limit * sizeof *last_place);
    if (!last_place) return false;
    for (int64_t *row = indices; row < indices + count; row += row_length) {
        for (size_t i = 0; i < row_length; i++) last_place[row[i]] = i;
        for (size_t i = 0; i < row_length; i++) row[i] = last_place[row[i]];
    }
    free(last_place);
    return true;
}

void ggp_check_indices(ggp_error *error, aclrtStream stream, const int64_t *indices, size_t count,
                       size_t row_length, int64_t limit, int64_t *lasts) {
    size_t size = count * sizeof *indices;
    int64_t *on_host = ggp_calloc(error, size);
    bool valid = on_host && CHECK(aclrtSynchronizeStream(stream)) &&
                 CHECK(aclrtMemcpy(on_host, size, indices, size, ACL_MEMCPY_DEVICE_TO_HOST)) &&
                 all_in_range(error, on_host, count, limit);
    if (valid && lasts && replace_by_last_places(error, on_host, count, row_length, limit))
        CHECK(aclrtMemcpy(lasts, size, on_host, size, ACL_MEMCPY_HOST_TO_DEVICE));
    free(on_host);
}
