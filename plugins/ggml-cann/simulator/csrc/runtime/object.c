/* The table of live handles. */
#include <search.h>

#include "../simulator.h"

static const char *const names[KINDS] = {
    [TENSOR] = "tensor",
    [SCALAR] = "scalar",
    [INT_ARRAY] = "int array",
    [BOOL_ARRAY] = "bool array",
    [TENSOR_LIST] = "tensor list",
    [EXECUTOR] = "executor",
    [STREAM] = "stream",
    [EVENT] = "event",
    [PHYSICAL] = "physical memory",
};

static void *by_handle;
static LIST_HEAD(, Object) by_kind[KINDS];

static int compare(const void *left, const void *right) {
    const Object *a = left, *b = right;
    return (a->handle > b->handle) - (a->handle < b->handle);
}

void *sim_create(Kind kind, size_t size) {
    static uintptr_t serial;
    Object *object = calloc(1, size);
    require(object, ACL_ERROR_BAD_ALLOC, "the host is out of memory");
    *object = (Object){.handle = (Handle)(++serial << 4), .kind = kind, .device = sim_device()};
    tsearch(object, &by_handle, compare);
    LIST_INSERT_HEAD(&by_kind[kind], object, link);
    return object;
}

void *sim_find(Kind kind, Handle handle) {
    Object **found = tfind(&(Object){.handle = handle}, &by_handle, compare);
    return found && (*found)->kind == kind ? *found : NULL;
}

void *sim_get(Kind kind, Handle handle, aclError otherwise) {
    void *object = sim_find(kind, handle);
    require(object, otherwise, "the %s is %s", names[kind],
            handle ? "already destroyed, or never was one" : "NULL");
    return object;
}

void sim_destroy(void *object) {
    tdelete(object, &by_handle, compare);
    LIST_REMOVE((Object *)object, link);
    free(object);
}

void *first_object(Kind kind) {
    return LIST_FIRST(&by_kind[kind]);
}

size_t count_objects(Kind kind, int device) {
    size_t count = 0;
    FOR_EACH(Object, object, kind) count += device == NO_DEVICE || object->device == device;
    return count;
}
