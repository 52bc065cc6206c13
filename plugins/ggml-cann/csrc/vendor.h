/* CANN's functions, found at run time, and what becomes of their failures. */
#pragma once

#include <stdbool.h>

#include "acl_types.h"

#define GGP_EXPORT __attribute__((visibility("default")))

typedef int32_t aclnnStatus;
typedef struct aclOpExecutor aclOpExecutor;
typedef struct aclTensor aclTensor;
typedef struct aclScalar aclScalar;
typedef struct aclIntArray aclIntArray;
typedef struct aclTensorList aclTensorList;

/* Pointers under the vendor's names. They are hidden, so they shadow nothing. */
#define FUNCTION(need, result, name, ...) extern result (*name)(__VA_ARGS__);
#include "acl_descriptors.def"
#include "acl_runtime.def"
#undef FUNCTION

typedef enum { GGP_OK, GGP_FAILED, GGP_NO_MEMORY, GGP_BAD_INDEX } ggp_status;

/* A function that takes one returns whether it succeeded. The caller zeroes it. It keeps the
   first failure, so that cleaning up can go on, and fail too, without hiding the cause. */
typedef struct {
    ggp_status status;
    char text[2048];
} ggp_error;

/* Note a failure of our own. Returns false. */
__attribute__((format(printf, 3, 4))) bool ggp_fail(ggp_error *error, ggp_status status,
                                                    const char *format, ...);

/* Note a vendor's `code`, with its text. `call` is a name; anything from a "(" on is dropped. */
bool ggp_check(ggp_error *error, const char *call, int code);
#define CHECK(call) ggp_check(error, #call, call)

/* Zeroed host memory, or NULL. */
void *ggp_calloc(ggp_error *error, size_t size);

/* The symbol from any of the open libraries, or NULL. */
void *ggp_find(const char *name);
bool ggp_has_vmm_functions(void);

/* Make `device` this thread's. Another library may have changed it, so nothing is remembered. */
bool ggp_bind(ggp_error *error, int device);

/* `ggp_bind` with a second try, because giving up before a release would leak. */
void ggp_bind_to_release(ggp_error *error, int device);

static inline size_t ggp_round_up(size_t size, size_t unit) {
    return (size + unit - 1) / unit * unit;
}
