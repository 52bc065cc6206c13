/* Scratch memory for the work of one stream. One thread at a time uses a pool, its device bound. */
#pragma once

#include "vendor.h"

typedef struct ggp_pool ggp_pool;

/* `size` bytes, aligned to 128, or NULL on failure. */
void *ggp_pool_take(ggp_error *error, ggp_pool *pool, size_t size);

/* Give back the newest piece. Queued work may still use it: what gets it next is queued later. */
void ggp_pool_give(ggp_pool *pool, void *address);
